"""The suites: sets of benchmarks on which methods are ranked together."""

from dataclasses import dataclass, replace

from fedbench.utils import plugins


@dataclass(frozen=True, kw_only=True)
class Suite:
    name: str
    title: str
    summary: str
    data: str
    """The kind of data that its benchmarks hold, as a heading."""
    development: tuple[str, ...]
    """Develop a method on these alone. Its results on the others are then a fair test."""
    held_back: tuple[str, ...]
    seen_by: tuple[str, ...] = ()
    """The built-in methods that were designed when results on the benchmarks held back were known."""
    model: str | None = None
    """What `run` takes unless it is given a model. None is each benchmark's own."""
    with_encoders: tuple[str, ...] = ()
    """The boards that are also ranked by themselves, so that a method which suits only them has a rank."""

    @property
    def boards(self) -> tuple[str, ...]:
        return (*self.development, *self.held_back)

    def only(self, boards: tuple[str, ...]) -> "Suite":
        """Return the suite of just these boards, in the same two groups."""
        first, second = (tuple(filter(boards.__contains__, own)) for own in (self.development, self.held_back))
        return replace(self, development=first, held_back=second, with_encoders=())


TABLES = Suite(
    name="suite",
    title="The suite",
    summary="One method on 13 of the real tables below, ranked together",
    data="Tabular data",
    development=("prostate", "heart-mixed", "stroke", "warfarin", "metabric"),
    held_back=(
        *("malaria", "brain-injury", "gusto", "tcga-pancancer"),
        *("immunotherapy", "lymph-nodes", "microbiome", "brain-age"),
    ),
    seen_by=("fedgamm",),
    model="linear",
)
DEEP = Suite(
    name="deep-suite",
    title="The deep suite",
    summary="One method on 7 benchmarks of real images, sound, text and time series, ranked together",
    data="Images, sound, text and time series",
    development=("skin", "verbal-autopsy", "sepsis"),
    held_back=("mitoses", "heart-sounds", "skin-masks", "blood-cells"),
    with_encoders=("skin", "verbal-autopsy", "mitoses"),
)
SUITES = {suite.name: suite for suite in (TABLES, DEEP)}


def available() -> list[Suite]:
    """Return the suites whose names no benchmark of the user's has taken."""
    return [suite for name, suite in SUITES.items() if not plugins.overrides(name)]


def named(benchmark: object) -> Suite | None:
    return next((suite for suite in available() if benchmark == suite.name), None)


def holding(board: str) -> Suite | None:
    return next((suite for suite in available() if board in suite.boards), None)
