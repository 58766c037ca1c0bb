"""How to read a board: what was measured, against what, and what its means leave out."""

from collections.abc import Iterator

import numpy as np

from fedbench.channels import PLAIN
from fedbench.core.stress import Stress
from fedbench.engine.scores import LOCAL_TUNED
from fedbench.leaderboard.board import DIVERGED, FEWEST_OF_A_CLASS, Board
from fedbench.metrics.metric import Metric
from fedbench.models.choice import OWN
from fedbench.utils.errors import listed


def explanation(board: Board) -> str:
    sentences = (
        [*_method(board), *_conditions(board), *_seeds(board), *_left_out(board), *_older_entries(board)]
        if board.rows
        else []
    )
    if board.benchmark.published:
        sentences.append("Rows marked published are a paper's figures × 100 on real data, and were not rerun.")
        sentences.append(
            f"Their mean is the {board.ranking.title} at the external centre, and the brackets hold its 95% interval."
        )
        sentences.append("Each is from one training, so no difference between them is known to exceed that of seeds.")
    return " ".join(sentences)


def scaled(metric: Metric) -> str:
    return " × 100" if metric.scale == "percent" else ""


def _method(board: Board) -> Iterator[str]:
    first, uncertainty = board.rows[0], board.benchmark.uncertainty
    source = "synthetic" if board.benchmark.synthetic else "real"
    weights = " weighted by their patients" if board.benchmark.by_patients else ""
    yield (
        f"Mean {board.ranking.title}{scaled(board.ranking)} over silos{weights}, measured on {source} data in "
        f"{first.scores.repeats:,} repeat{'s' * (first.scores.repeats > 1)}. Rows are in the order of their means."
    )
    if reason := board.benchmark.unranked_because:
        yield f"They are not ranked, because {reason}."
    if board.ranking.sign < 0:
        yield "Lower is better, so a difference below 0 is a gain."
    if first.scores.repeats < uncertainty.fewest_repeats:
        yield f"Differences are paired. No interval is shown, as one needs {uncertainty.fewest_repeats} repeats."
    else:
        yield (
            f"Differences are paired, with 95% {uncertainty.description}. The ties end at the first row that is "
            "clearly worse than the leader, or whose mean lies outside the leader's own interval."
        )
    if diverged := [f"{row.name} in {count}" for row in board.rows if (count := board.diverged(row))]:
        yield (
            f"A repeat has diverged if its loss is over {DIVERGED} times the usual, and that row counts as a loss. Of "
            f"{first.scores.repeats:,} repeats, that befell {listed(diverged)}."
        )
    here = "in the first division" if len(board.divisions) > 1 else "here"
    if any(row.series == LOCAL_TUNED for row in board.rows):
        yield (
            f'"vs local" and "better than alone" are against the stronger of local and local-tuned, which {here} is '
            f"{board.alone(first).method}."
        )
    if pooled := board.pooled(first):
        yield f'"vs pooled" is against the pooled reference with the best mean, which {here} is {pooled.name}.'


def _conditions(board: Board) -> Iterator[str]:
    budget = board.benchmark.budget
    if (model := board.benchmark.chosen_model) and model.kind != OWN:
        linear = (
            " local-tuned and centralized-mixed stay linear."
            if any(row.series == LOCAL_TUNED for row in board.rows)
            else ""
        )
        yield f"The model is {model.name}.{linear if model.kind != 'linear' else ''}"
    if encoder := board.rows[0].entry.run.manifest.encoder:
        yield f"The pretrained encoder is {encoder}, unless a name ends in another."
    if budget.stress:
        yield f"{Stress.of(budget.stress).sentence} The references and all test rows were left as they are."
    elif budget.participation < 1:
        yield f"In each round, {100 * budget.participation:g}% of the silos took part."
    if budget.channel != PLAIN:
        yield f"Replies went through the channel {budget.channel}."
    yield from free_riders_note(board)


def free_riders_note(board: Board) -> Iterator[str]:
    if board.some_ride_free:
        riders, silos = board.free_riders.sum(), (~board.only_testing).sum()
        yield (
            f"Only {riders} of the {silos} silos were left out in turn, so free-riding and joining are means of those "
            "alone."
        )


def _seeds(board: Board) -> Iterator[str]:
    """Yield sentences on the seeds of networks on a fixed test set, whose first repeats are the training seeds."""
    if not (seeds := getattr(board.benchmark.uncertainty, "n_seeds", 0)):
        return
    if seeds == 1 or board.rows[0].scores.repeats < seeds:
        yield "Each row was trained with one seed, so no difference here is known to exceed the spread between seeds."
        return
    rows = board.divisions[board.rows[0].division]
    by_seed = {row.name: board.ranking.factor * board.over_silos(board.counted(row))[:seeds] for row in rows}
    widest, leader = max(map(np.ptp, by_seed.values())), (board.leader(rows) or rows[0]).name
    best, others = by_seed.pop(leader), by_seed.items()
    beyond = [name for name, own in others if abs(best.mean() - own.mean()) > max(np.ptp(best), np.ptp(own))]
    within = [name for name, _ in others if name not in beyond]
    yield f"Between its {seeds} training seeds, a row's score spreads by up to {widest:.2g}."
    if beyond:
        yield f"These lie further from {leader} than either spreads between seeds: {listed(beyond, 30)}."
    if within:
        yield f"These do not lie that far from {leader}: {listed(within, 30)}."


def _left_out(board: Board) -> Iterator[str]:
    row, title = board.rows[0], board.ranking.title
    if board.thin_silos:
        silos = listed([f"{silo} ({count:.1f})" for silo, count in board.thin_silos.items()])
        yield (
            f"A silo whose test rows hold fewer than {FEWEST_OF_A_CLASS} patients of either class, on average, is "
            f"left out of the means of AUC, AP and calibration. That leaves out {silos}."
        )
    best = board.leading_method or row
    scores = zip(row.scores.silos, board.per_silo(best.of(board.metric)), board.only_testing, strict=True)
    if apart := [
        f"{board.ranking.factor * score:.4g} at {silo}" for silo, score, only in scores if only and not np.isnan(score)
    ]:
        yield f"A silo that only tests has no local model, so means leave it out. {best.name} has {listed(apart)}."
    tested = ~np.isnan(row.scores.values[row.series][0]).all(1)
    counts = zip(row.scores.silos, np.isnan(row.of(board.metric)).sum(0) * tested, strict=True)
    if places := [f"at {silo} in {count}" for silo, count in counts if count and silo not in board.thin_silos]:
        yield (
            f"{title} is undefined {listed(places)} of {row.scores.repeats} repeats, because "
            f"{row.scores.reasons.get(board.metric)}. Means leave those out."
        )


def _older_entries(board: Board) -> Iterator[str]:
    version = board.benchmark.version
    if older := sorted({row.entry.name for row in board.rows if row.entry.run.manifest.benchmark_version < version}):
        yield f"These followed a protocol before version {version}, and should be run again: {listed(older)}."
