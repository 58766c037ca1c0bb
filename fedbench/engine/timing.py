"""The `timing` in a run's details."""

import dataclasses
import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fedbench.engine.evaluation import Evaluator, Scored
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.runtimes.hub import Timing

PARTS = ("computing", "transfer", "waiting")


def timing_of_exchanges(exchanges: Sequence[Timing]) -> dict[str, Any]:
    """An exchange carries one round of every repeat, arm and candidate that runs at the time.

    The survey and the final scoring are exchanges but not rounds. The first round also loads code, so the means
    leave it out.
    """
    rounds = [one for one in exchanges if any(not step.startswith("<") for step in one.steps.split(", "))]
    rounds = rounds[1:] or rounds or list(exchanges)
    return {
        "seconds": round(sum(getattr(one, part) for one in exchanges for part in PARTS), 5),
        "per_round": {part: round(fmean(getattr(one, part) for one in rounds), 5) for part in (*PARTS, "bytes")},
        "exchanges": [vars(one) for one in exchanges],
    }


def timed_in_process(evaluator: Evaluator, method: Method, options: Options) -> Scored:
    """Return a method's scores with its timing.

    Nothing travels or waits, so the whole run is shared out over its rounds. Bytes are one federation's.
    """
    started = time.perf_counter()
    scored = evaluator.run_method(method, options)
    seconds, rounds = time.perf_counter() - started, max(scored.cost.rounds, 1)
    parts = {"computing": round(seconds / rounds, 5), "transfer": 0.0, "waiting": 0.0}
    timing = {"seconds": round(seconds, 5), "per_round": parts | {"bytes": round(scored.cost.bytes / rounds)}}
    return dataclasses.replace(scored, details={"timing": timing, **scored.details})
