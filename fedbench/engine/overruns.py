"""Telling the user, as soon as it shows, that a run cannot go on a board."""

from fedbench.core import Budget
from fedbench.engine.trials import Cost
from fedbench.utils.progress import log


def overrun_notice(method: str, cost: Cost, budget: Budget) -> str | None:
    faults = " and ".join(cost.overruns(budget))
    return f"{method} goes over the budget, so it cannot be submitted: {faults}." if faults else None


class OverrunWatch:
    """A watcher of a run's cost, which warns once of an overrun."""

    def __init__(self, method: str, budget: Budget) -> None:
        self._method, self._budget, self._warned = method, budget, False

    def __call__(self, cost: Cost) -> None:
        if not self._warned and (notice := overrun_notice(self._method, cost, self._budget)):
            log.warning("%s", notice)
            self._warned = True
