"""Datasets and benchmarks for cross-silo federated learning in medicine.

The names in `__all__` are the public API. Each is imported on first use, so that `import fedbench` stays quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedbench.errors import DataUnavailable, FedbenchError
from fedbench.version import __version__

if TYPE_CHECKING:
    from fedbench.api.advise import Advice, advise
    from fedbench.api.compare import compare
    from fedbench.api.compare_runtimes import compare_runtimes
    from fedbench.api.demo import demo
    from fedbench.api.deploy import deploy, serve, site
    from fedbench.api.download import download
    from fedbench.api.export import export
    from fedbench.api.import_maps import import_maps
    from fedbench.api.info import info
    from fedbench.api.leaderboard import standings
    from fedbench.api.new_benchmark import new_benchmark
    from fedbench.api.new_method import new_method
    from fedbench.api.predict import predict
    from fedbench.api.preprocess import preprocess
    from fedbench.api.reproduce import reproduce
    from fedbench.api.result import Result
    from fedbench.api.run import run
    from fedbench.api.score_lesions import score_lesions
    from fedbench.api.submit import submit, verify
    from fedbench.api.train import train
    from fedbench.benchmarks.federation import federation
    from fedbench.benchmarks.spc import spc_synthetic
    from fedbench.columns import Column
    from fedbench.core import Batch, Budget, Federation, GradientStrategy, Learner, Model, Silo, Strategy, Training
    from fedbench.datasets import load
    from fedbench.datasets.base import Card, SiloCard
    from fedbench.datasets.harmonize import harmonize
    from fedbench.datasets.tabular import TabularDataset
    from fedbench.leaderboard.checks import CheckFailed, check
    from fedbench.leaderboard.protocol import Rejected
    from fedbench.metrics.metric import Metric
    from fedbench.outcomes.base import Outcome

_EXPORTS = {
    "api.advise": ("Advice", "advise"),
    "api.compare": ("compare",),
    "api.compare_runtimes": ("compare_runtimes",),
    "api.demo": ("demo",),
    "api.deploy": ("deploy", "serve", "site"),
    "api.download": ("download",),
    "api.export": ("export",),
    "api.import_maps": ("import_maps",),
    "api.info": ("info",),
    "api.leaderboard": ("standings",),
    "api.new_benchmark": ("new_benchmark",),
    "api.new_method": ("new_method",),
    "api.predict": ("predict",),
    "api.preprocess": ("preprocess",),
    "api.reproduce": ("reproduce",),
    "api.result": ("Result",),
    "api.run": ("run",),
    "api.score_lesions": ("score_lesions",),
    "api.submit": ("submit", "verify"),
    "api.train": ("train",),
    "benchmarks.spc": ("spc_synthetic",),
    "core": ("Batch", "Budget", "Federation", "GradientStrategy", "Learner", "Model", "Silo", "Strategy", "Training"),
    "metrics.metric": ("Metric",),
    "outcomes.base": ("Outcome",),
    "benchmarks.federation": ("federation",),
    "datasets": ("load",),
    "datasets.base": ("Card", "SiloCard"),
    "datasets.harmonize": ("harmonize",),
    "datasets.tabular": ("TabularDataset",),
    "columns": ("Column",),
    "leaderboard.checks": ("CheckFailed", "check"),
    "leaderboard.protocol": ("Rejected",),
}

__all__ = [
    "Advice",
    "Batch",
    "Budget",
    "Card",
    "CheckFailed",
    "Column",
    "DataUnavailable",
    "FedbenchError",
    "Federation",
    "GradientStrategy",
    "Learner",
    "Metric",
    "Model",
    "Outcome",
    "Rejected",
    "Result",
    "Silo",
    "SiloCard",
    "Strategy",
    "TabularDataset",
    "Training",
    "__version__",
    "advise",
    "check",
    "compare",
    "compare_runtimes",
    "demo",
    "deploy",
    "download",
    "export",
    "federation",
    "harmonize",
    "import_maps",
    "info",
    "load",
    "new_benchmark",
    "new_method",
    "predict",
    "preprocess",
    "reproduce",
    "run",
    "score_lesions",
    "serve",
    "site",
    "spc_synthetic",
    "standings",
    "submit",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
