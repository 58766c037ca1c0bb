"""Whether a run followed its benchmark's protocol. This needs no data, and executes nothing."""

from collections.abc import Iterator
from pathlib import Path

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.scores import OPTIONAL_METRICS, Series
from fedbench.running.manifest import REFERENCES, Manifest, budget_differences
from fedbench.running.run import MANIFEST, Run
from fedbench.running.stated import as_it_ran
from fedbench.utils.errors import FedbenchError


class Rejected(FedbenchError):
    """A run or an entry failed verification."""


def require_protocol(run: Run, benchmark: Benchmark) -> None:
    if faults := list(departures(run, benchmark)):
        lines = "".join(f"\n  - {fault}" for fault in faults)
        raise Rejected(f"{run.manifest.method} is off the protocol of {benchmark.name}:{lines}")


def require_place(manifest: Manifest, board: Path) -> None:
    """Refuse a user's own federation on the board of a benchmark that only has the same name."""
    others = (Manifest.read(path) for path in board.glob(f"[!._]*/{MANIFEST}"))
    if (
        manifest.protocol is not None
        and board.name == manifest.benchmark
        and any(one.protocol is None for one in others)
    ):
        raise Rejected(
            f"This run is of a federation of your own, and {board} is the board of fedbench's {board.name}. Give "
            "--boards another folder, or give the federation another name."
        )


def departures(run: Run, benchmark: Benchmark) -> Iterator[str]:
    benchmark = as_it_ran(benchmark, run)
    manifest, scores, budget = run.manifest, run.scores, benchmark.budget
    # A run on a lower version of the benchmark can be shown, though not rerun.
    if manifest.benchmark != benchmark.name or manifest.benchmark_version > benchmark.version:
        yield f"it ran on {manifest.benchmark} version {manifest.benchmark_version}, not version {benchmark.version}"
    if benchmark.synthetic and not manifest.synthetic:
        yield "it does not say that its data is synthetic"
    if manifest.runtime == "imported" and benchmark.data.kind != "scans":
        yield "it says that its predictions were imported, and this benchmark takes only methods"
    # Another encoder is declared with the model, and only a rerun can tell its revision.
    own = not (manifest.model and manifest.model.encoder) and benchmark.encoder
    if own and manifest.encoder != own.declared:
        yield f"it declares the encoder {manifest.encoder}, not {own.declared}"
    if manifest.lost_silos:
        yield f"it went on without {', '.join(manifest.lost_silos)}"
    if manifest.seed != benchmark.seed:
        yield f"it has other splits: seed {manifest.seed}, not {benchmark.seed}. Run it without --seed"
    if scores.repeats != benchmark.repeats or manifest.repeats != benchmark.repeats:
        found = manifest.repeats if scores.repeats == benchmark.repeats else scores.repeats
        yield f"it has {found} repeats, not {benchmark.repeats}. Run it without --repeats"
    # A version that cannot share a board with this one had a budget of its own.
    if benchmark.is_comparable_with(manifest.benchmark_version):
        for key, (found, allowed) in budget_differences(manifest.budget, budget).items():
            yield f"its budget has {key}={found}, not {allowed}. Run it without that option"
        yield from manifest.cost.overruns(budget)
    # Another model can cost far more, so it need not leave silos out.
    due = min(benchmark.free_riders, len(scores.silos)) if len(scores.silos) > 1 and not manifest.model else 0
    if manifest.free_riders < due:
        yield f"it left out only {manifest.free_riders} silos in turn. Run it without --free-riders"
    covered = set(benchmark.metrics) - OPTIONAL_METRICS <= set(scores.metrics) <= set(benchmark.metrics)
    if not covered or set(scores.silos) != set(manifest.patients):
        yield "its scores do not cover the benchmark's metrics and silos"
    if manifest.method != REFERENCES and Series(manifest.method, "federated") not in scores.values:
        yield f"it has no federated scores of {manifest.method}"
