"""The built-in methods, a file each. Listing them imports none of them."""

import importlib
from typing import Any

from fedbench import plugins
from fedbench.errors import FedbenchError, unknown_name

# name: (module, class, what it does)
_BUILT_IN = {
    "one-shot": ("one_shot", "OneShot", "Each silo fits exactly, and the weights are averaged once"),
    "fedavg": ("fedavg", "FedAvg", "Local gradient steps, averaged each round"),
    "fedprox": ("fedprox", "FedProx", "FedAvg with local steps pulled toward the global model"),
    "scaffold": ("scaffold", "Scaffold", "FedAvg with control variates against drift"),
    "fedadam": ("fedopt", "FedAdam", "Adam at the server, on the averaged update"),
    "fedyogi": ("fedopt", "FedYogi", "Yogi at the server, on the averaged update"),
    "fedadagrad": ("fedopt", "FedAdagrad", "Adagrad at the server, on the averaged update"),
    "cyclic": ("cyclic", "Cyclic", "One model is trained at each silo in turn"),
    "fedavg-finetune": ("finetune", "FedAvgFineTune", "FedAvg, then more steps at each silo"),
    "fednova": ("fednova", "FedNova", "FedAvg with updates normalized by their number of steps"),
    "ditto": ("ditto", "Ditto", "FedAvg, then a personal model pulled toward the global one"),
    "fedper": ("fedper", "FedPer", "FedAvg in which each silo keeps its own output layer"),
    "ensemble": ("ensemble", "Ensemble", "The mean probability of models trained alone"),
    "median": ("median", "Median", "FedAvg with a coordinate-wise median in place of the mean"),
    "glore": ("glore", "Glore", "Federated Newton, which gives the pooled fit exactly"),
    "shrinkage": ("shrinkage", "Shrinkage", "The pooled fit, then each silo refitted under a prior centred on it"),
    "lf2l": ("lf2l", "Lf2l", "A net on a silo's own columns, blended with one on the federated embedding"),
    "lf2l-literal": ("lf2l", "Lf2lLiteral", "LF2L as its paper words it, which equals training alone"),
    "lf2l-distill": ("lf2l", "Lf2lDistill", "A net on a silo's own columns, taught by the federated embedding"),
}

__all__ = [title for _, title, _ in _BUILT_IN.values()]


def summaries() -> dict[str, str]:
    """The name of each method, built in or from another package, with a line on it."""
    found = {name: summary for name, (_, _, summary) in _BUILT_IN.items()}
    for name, point in plugins.registered("strategies").items():
        found.setdefault(name, plugins.provider(point))
    return found


def is_shipped(name: str) -> bool:
    """Whether the method is fedbench's own, and not another package's."""
    return name in _BUILT_IN


def built_in(name: str) -> Any:
    """The class of the installed method with this name."""
    if name not in _BUILT_IN:
        if (point := plugins.registered("strategies").get(name)) is None:
            raise unknown_name("method", name, summaries())
        if getattr(method := plugins.load_plugin(point), "name", None) != name:
            raise FedbenchError(f"{point.value} is registered as {name}, so it must be a Strategy with that `name`.")
        return method
    module, title, _ = _BUILT_IN[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), title)


def __getattr__(title: str) -> Any:
    for name, entry in _BUILT_IN.items():
        if entry[1] == title:
            return built_in(name)
    raise AttributeError(f"module {__name__!r} has no attribute {title!r}")
