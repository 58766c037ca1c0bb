"""The contracts between a strategy, the federation and silos that run it, and the model that it trains."""

from fedbench.core.budget import OPTIMIZERS, Budget
from fedbench.core.models import (
    Adjust,
    Batch,
    ConvexModel,
    EmbeddingModel,
    HiddenLayerModel,
    Loss,
    Model,
    NetworkModel,
    Noise,
    Predictor,
    Rows,
    Teacher,
    Training,
    TreeModel,
)
from fedbench.core.strategy import Alone, Federation, GradientStrategy, Learner, Silo, Strategy, privacy_of

__all__ = [
    "OPTIMIZERS",
    "Adjust",
    "Alone",
    "Batch",
    "Budget",
    "ConvexModel",
    "EmbeddingModel",
    "Federation",
    "GradientStrategy",
    "HiddenLayerModel",
    "Learner",
    "Loss",
    "Model",
    "NetworkModel",
    "Noise",
    "Predictor",
    "Rows",
    "Silo",
    "Strategy",
    "Teacher",
    "Training",
    "TreeModel",
    "privacy_of",
]
