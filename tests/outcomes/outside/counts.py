"""A further outcome, as a user would write it: counts, under Poisson's likelihood."""

from dataclasses import dataclass

import numpy as np

import fedbench


def deviance(outputs, counts):
    return 2 * (counts * (np.log(np.maximum(counts, 1)) - outputs) - counts + np.exp(outputs)).mean(1)


@dataclass(frozen=True)
class Counts(fedbench.Outcome):
    name = "counts"
    criterion = "deviance"
    curvature = 5.0

    @property
    def metrics(self):
        return {"deviance": fedbench.Metric(deviance, "deviance", better="lower", scale="plain")}

    def loss(self, outputs, targets):
        return (outputs.exp() - targets * outputs).sum()

    def base_rate(self, targets):
        return np.log(targets.mean(1))
