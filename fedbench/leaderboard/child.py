"""A `Rerun` of submitted code in a process of its own, with a clean environment and, where possible, no network.

Requests go down pickled. Answers come back as JSON and tensors, so reading one executes nothing. The child only
reports: the parent compares, so a child that ends early, with any status, has passed nothing.
"""

import dataclasses
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import cloudpickle
import torch

from fedbench.datasets.fetch import cache_folder
from fedbench.engine.scores import Scores, Series
from fedbench.leaderboard.protocol import Rejected
from fedbench.leaderboard.rerun import Curve, Identity, Rerun
from fedbench.running.manifest import Manifest
from fedbench.runtimes import wire
from fedbench.runtimes.processes import isolation
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log

PASSED_ON = "FEDBENCH_PASS_ENV"
"""The variable that names further variables for the child, with commas between them."""
_HARMLESS = (
    *("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "TEMP", "SYSTEMROOT", "USERNAME", "USERPROFILE", "LD_LIBRARY_PATH"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "CUDA_VISIBLE_DEVICES"),
    *("NUMBA_CACHE_DIR", "TORCH_HOME", "HF_HOME", "FEDBENCH_BENCHMARKS", "FEDBENCH_SPC"),
)
_LENGTH_BYTES, _LONGEST_ANSWER = 8, 2**31

Value = TypeVar("Value")


@dataclass(frozen=True)
class _Repeats:
    manifest: Manifest
    silos: tuple[str, ...]
    metrics: tuple[str, ...]
    series: list[tuple[str, str]]
    values: list[Any]


class InChild:
    """The parent's handle on a rerun in a child process. It has the methods of `Rerun`."""

    def __init__(self, requests: IO[bytes], answers: IO[bytes]) -> None:
        self._requests, self._answers = requests, answers

    def identity(self) -> Identity:
        return self._ask(Identity, "identity")

    def repeats(self, numbers: Sequence[int], nudges: int = 0) -> tuple[Scores, Manifest]:
        found = self._ask(_Repeats, "repeats", numbers, nudges)
        shape = (len(numbers), len(found.silos), len(found.metrics))
        shaped = [part for part in found.values if isinstance(part, torch.Tensor) and part.shape == shape]
        if not shaped or len(shaped) != len(found.series):
            raise Rejected("The rerun did not give the scores that it was asked for.")
        values = {Series(*series): part.double().numpy() for series, part in zip(found.series, shaped, strict=True)}
        return Scores(found.silos, found.metrics, values, {}), found.manifest

    def require_honesty(self, times_chosen: Sequence[int]) -> bool:
        return self._ask(bool, "require_honesty", times_chosen)

    def curve(self, times_chosen: Sequence[int]) -> Curve:
        return self._ask(Curve, "curve", times_chosen)

    def send(self, request: object) -> None:
        # A child that has ended is noticed when its answer is missing.
        with suppress(BrokenPipeError):
            self._requests.write(cloudpickle.dumps(request))
            self._requests.flush()

    def _ask(self, kind: type[Value], name: str, *arguments: object) -> Value:
        self.send((name, arguments))
        length = int.from_bytes(self._answers.read(_LENGTH_BYTES))
        try:
            answer = wire.decode(self._answers.read(length) if length <= _LONGEST_ANSWER else b"")
            if "error" not in answer:
                return schema.parse(answer["value"], kind, "The answer")
        except (FedbenchError, KeyError) as error:
            raise Rejected("The submitted code ended its process, or broke it, before the rerun was done.") from error
        raise Rejected(str(answer["error"]))


@contextmanager
def in_child(rerun: Rerun) -> Iterator[InChild]:
    prefix = isolation() or ()
    log.warning(
        "Executing the submitted code in a process of its own, %s the network, and without your environment variables, "
        "except those that %s names. It can read and write your files, so this is no sandbox.",
        "without" if prefix else "which on this system keeps",
        PASSED_ON,
    )
    # -P keeps the working folder, which may be a stranger's clone, from supplying the verifier.
    command = [*prefix, sys.executable, "-P", "-m", __name__]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_environment())
    assert process.stdin and process.stdout
    try:
        (child := InChild(process.stdin, process.stdout)).send(rerun)
        yield child
        process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
    finally:
        process.kill()
        with suppress(BrokenPipeError), process:
            pass


def _environment() -> dict[str, str]:
    names = [*_HARMLESS, *map(str.strip, os.environ.get(PASSED_ON, "").split(","))]
    # A mirror's address may hold a password.
    if Path(os.environ.get("FEDBENCH_MIRROR", "")).is_dir():
        names.append("FEDBENCH_MIRROR")
    own = {"FEDBENCH_DATA": str(cache_folder()), "FEDBENCH_OFFLINE": "1", "HF_HUB_OFFLINE": "1"}
    own["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    return {name: os.environ[name] for name in names if name in os.environ} | own


def _plain(answer: Any) -> object:
    """What a method of `Rerun` returned, as JSON and tensors."""
    match answer:
        case (Scores() as scores, manifest):
            names = {"silos": scores.silos, "metrics": scores.metrics, "series": list(scores.values)}
            values = [torch.tensor(part) for part in scores.values.values()]
            return names | {"values": values, "manifest": dataclasses.asdict(manifest)}
        case Identity():
            return vars(answer)
    return answer


def _serve() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What the submitted code reads or prints must not touch the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    rerun = pickle.load(requests)
    while requests.peek(1):
        name, arguments = pickle.load(requests)
        try:
            with blamed_on_user():
                answer = wire.encode({"value": _plain(getattr(rerun, name)(*arguments))})
        except (FedbenchError, OSError) as error:
            answer = wire.encode({"error": str(error)})
        answers.write(len(answer).to_bytes(_LENGTH_BYTES) + answer)
        answers.flush()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _serve()
