"""A network for any table benchmark.

fedbench run heart-mixed --method fedbn --model examples/tabular_network.py --repeats 10 --curves
"""

from torch import nn


def model(inputs: int, outputs: int) -> nn.Module:
    """It gets (patients, inputs) standardized values, and returns (patients, outputs) logits."""
    return nn.Sequential(
        nn.Linear(inputs, 32),
        nn.BatchNorm1d(32),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(32, outputs),
    )
