"""A head on a frozen encoder's outputs, trained by DP-SGD."""

import torch
from torch import Tensor, nn

from fedbench.core import Training
from fedbench.learners.descent import private_mean
from fedbench.learners.head_parts import LENGTH, ScaledFeed, drawn_weights, layers_of
from fedbench.learners.networks.model import TorchModel
from fedbench.learners.networks.on_samples import SampleNetwork
from fedbench.learners.networks.optimizers import Optimizer
from fedbench.learners.networks.samples import Samples
from fedbench.utils.batching import without_gradient
from fedbench.utils.errors import FedbenchError
from fedbench.utils.randomness import Random


def _of_one_length(x: Tensor) -> Tensor:
    """Return each input scaled by itself, since a centre or a spread of all would spend privacy."""
    return LENGTH * nn.functional.normalize(x)


class PrivateHeadModel(TorchModel):
    """Two linear layers with a softsign between them."""

    reads_encodings = True

    def __init__(self, learner: SampleNetwork) -> None:
        super().__init__(learner.network, ScaledFeed(learner, _of_one_length), learner.outcome)
        self._loss, self._sizes = learner.outcome, (learner.example.shape[1], learner.outcome.outputs)
        if getattr(self._loss, "own_loss", None) or self._loss.name == "survival":
            raise FedbenchError("An epsilon needs a loss that is a sum over patients: no survival, and no own loss=.")

    def initial_weights(self, random: Random) -> Tensor:
        return drawn_weights(*self._sizes, random)

    def train(self, weights: Tensor, rows: Samples, training: Training) -> Tensor:
        if training.noise is None:
            return super().train(weights, rows, training)
        if training.loss or weights.shape != (self.network.size,):
            raise FedbenchError("With epsilon set, silo.train takes one head's weights, and no loss of your own.")
        return without_gradient(lambda start: self._descend(start.float(), rows, training), weights)

    def _descend(self, weights: Tensor, rows: Samples, training: Training) -> Tensor:
        optimizer = Optimizer(weights, training)
        for step in range(training.steps):
            current = optimizer.weights
            gradient = self.private_gradient(current, rows, training, training.random.about(step))
            optimizer.step(training.adjust(current.clone(), gradient).float() if training.adjust else gradient)
        return optimizer.leave()

    def private_gradient(self, weights: Tensor, rows: Samples, training: Training, random: Random) -> Tensor:
        """Return the noised mean of clipped gradients. Only the rows that are sampled are read."""
        noise = training.noise
        assert noise
        first, first_bias, last, last_bias = layers_of(weights, *self._sizes)

        def clipped_sum(sampled: Tensor) -> Tensor:
            if not len(positions := sampled.nonzero()[:, 0]):
                return torch.zeros_like(weights)
            x, y = self.feed.read(rows, positions, True)
            assert y is not None
            before = x @ first.T + first_bias
            after = nn.functional.softsign(before)
            with torch.enable_grad():
                logits = (after @ last.T + last_bias).detach().requires_grad_()
                (outer,) = torch.autograd.grad(self._loss.loss(logits, y), logits)
            inner = outer @ last / (1 + before.abs()).square()
            # A layer's gradient for one row is an outer product, whose norm is the product of the two norms.
            squares = sum(a.square().sum(1) * (1 + b.square().sum(1)) for a, b in ((inner, x), (outer, after)))
            factors = (noise.clip / torch.as_tensor(squares).sqrt().clamp(min=noise.clip))[:, None]
            inner, outer = inner * factors, outer * factors
            return torch.cat([(inner.T @ x).ravel(), inner.sum(0), (outer.T @ after).ravel(), outer.sum(0)])

        # With norms of 0, the factors only say who is sampled.
        return private_mean(torch.zeros(len(rows)), clipped_sum, noise, random)
