"""A method with state at the silos and at the server, which shows how much work a run did.

Each step adds a byte to the file that CALLS names. Step number STOP_AT is cut short, as by Ctrl-C.
"""

import os
from dataclasses import dataclass

import fedbench


def count_call():
    if path := os.environ.get("CALLS"):
        with open(path, "ab") as file:
            file.write(b".")
        if str(os.path.getsize(path)) == os.environ.get("STOP_AT"):
            raise KeyboardInterrupt


@dataclass(frozen=True)
class Counted(fedbench.GradientStrategy):
    candidates = ({"pace": 1.0}, {"pace": 0.5})

    def local(self, silo, weights):
        count_call()
        silo.state["drift"] = 0.3 * silo.state.get("drift", 0.0) + silo.train(weights) - weights
        return silo.state["drift"]

    def federate(self, fed):
        weights, velocity = fed.initial_weights, 0.0
        for _ in range(fed.rounds):
            velocity = 0.3 * velocity + 0.5 * fed.mean(fed.ask(self.local, weights))
            weights = weights + velocity
            yield weights
