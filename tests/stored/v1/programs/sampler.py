"""A method of no merit, in whose result each part of the documented interface has a say."""

from dataclasses import dataclass

import torch

import fedbench


@dataclass(frozen=True)
class Sampler(fedbench.GradientStrategy):
    needs = frozenset({"convex", "tabular"})
    candidates = ({"pull": 0.05}, {"pull": 0.2})

    pull: float = 0.1
    jitter: float = 0.01

    def features(self, patient):
        return {
            "age": patient["age"] / 10,
            "log density": (patient["psa"] / patient["volume"]).log(),
            "suspicious": patient["pirads"] >= 4,
        }

    def exact(self, silo: fedbench.Silo):
        return silo.solve(), silo.rows.y.mean()

    def curvature(self, silo, weights):
        loss, gradient, hessian = silo.derivatives(weights)
        return gradient * (1 + loss), hessian

    def local(self, silo, weights, scale):
        trained = silo.train(weights, adjust=lambda current, gradient: gradient + self.pull * (current - weights))
        silo.state["seen"] = silo.state.get("seen", 0.0) + silo.loss(trained) / silo.steps
        noise = silo.random.about("jitter").normal(len(weights)) + silo.random.about("shift", 1).uniform(1)
        return trained + self.jitter * scale * noise

    def federate(self, fed: fedbench.Federation):
        fit, prevalence = fed.mean(fed.ask(self.exact))
        weights = (fed.initial_weights + fit) / 2
        gradient, hessian = fed.mean(fed.ask(self.curvature, weights))
        weights = weights - 0.25 * torch.linalg.solve(hessian, gradient)
        yield weights
        for round in range(fed.rounds - 2):
            asked = sorted({*fed.shuffled("members", round)[:2], max(fed.sizes, key=fed.sizes.get)})
            scale = prevalence + fed.random.about("scale", round).uniform() / fed.budget.steps
            weights = fed.mean(fed.ask(self.local, weights, scale, silos=asked))
            yield weights

    def personalize(self, silo, weights):
        prior = torch.eye(len(weights), dtype=weights.dtype) * (silo.size + len(silo.name))
        own = torch.where(silo.model.head, silo.solve(weights, prior), weights)
        alone = silo.alone()
        half = silo.rows.take(silo.random.about("half").permutation(silo.size)[: silo.size // 2])
        apart = alone.train(alone.train(alone.initial_weights), half)
        share = 1 / (silo.budget.rounds + silo.state.get("seen", 0.0))
        centre = silo.rows.x[:, 0].mean()

        def predict(rows):
            logits = (1 - share) * silo.model.predict(own, rows) + share * alone.model.predict(apart, rows)
            return logits + 0.01 * (rows.x[:, 0] - centre)

        return predict

    def predict(self, model: fedbench.Model, weights, rows):
        return 0.9 * model.predict(weights, rows)
