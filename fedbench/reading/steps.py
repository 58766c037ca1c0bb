"""What a schema can do to its rows besides reading them."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from fedbench.reading.ledger import PATIENT, KeptRows, is_widespread
from fedbench.reading.report import Action, quoted

Expression = Callable[[pd.DataFrame], pd.Series]


@dataclass(frozen=True)
class Exclude:
    reason: str
    where: Expression
    action: Action = "dropped"

    def __call__(self, ledger: KeptRows) -> None:
        ledger.record(self.action, self.where(ledger.frame), self.reason)


@dataclass(frozen=True)
class Require:
    """Drop the rows in which any of `columns` is unknown."""

    columns: tuple[str, ...]
    optional: bool = False
    """Whether a file may lack the column altogether."""

    def __call__(self, ledger: KeptRows) -> None:
        for column in self.columns:
            if ledger.columns.get(column) or not self.optional:
                ledger.record("dropped", ledger.frame[column].isna(), "missing", column)


@dataclass(frozen=True)
class Derive:
    column: str
    value: Expression

    def __call__(self, ledger: KeptRows) -> None:
        ledger.frame[self.column] = self.value(ledger.frame)


@dataclass(frozen=True)
class Adjust:
    """Give `column` a new value in some rows, and report those in which it differs."""

    column: str
    reason: str
    where: Expression
    value: Callable[[pd.DataFrame], pd.Series | float]

    def __call__(self, ledger: KeptRows) -> None:
        old = ledger.frame[self.column]
        new = ledger.frame[self.column] = old.mask(self.where(ledger.frame), self.value(ledger.frame))
        ledger.record("changed", new.notna() & (new != old), self.reason, self.column)


@dataclass(frozen=True)
class Agree:
    """A step that sets `column` to whichever of `sources` is known. Where two are, they must say the same."""

    column: str
    sources: tuple[str, ...]

    def __call__(self, ledger: KeptRows) -> None:
        values = ledger.frame[list(self.sources)]
        headers = [header for name in self.sources for header in ledger.columns.get(name, ())]
        highest = values.max(axis=1)
        ledger.refuse(
            highest > values.min(axis=1),
            f"the columns {quoted(headers)} disagree about {self.column}. Correct the row, or name the one to use "
            f"in a mapping file, below [columns], as {' or '.join(self.sources)}.",
        )
        ledger.frame[self.column] = highest


@dataclass(frozen=True)
class OneRowPerPatient:
    """Merge the rows of a patient: the highest of each of `highest`, and the one value of each of `same`."""

    same: tuple[str, ...]
    highest: tuple[str, ...]

    def __call__(self, ledger: KeptRows) -> None:
        frame, same, highest = ledger.frame, list(self.same), list(self.highest)
        ledger.refuse(
            frame[PATIENT].isna() & frame[same].isna().all(axis=1) & frame[highest].notna().any(axis=1),
            "it has only a lesion's findings, which may or may not belong to the patient above. "
            "Give every row a patient ID, or delete the row.",
        )
        shared = frame[frame[PATIENT].notna() & frame[PATIENT].duplicated(keep=False)]
        patients = shared.groupby(PATIENT)[same + highest]
        top, bottom = patients.transform("max"), patients.transform("min")
        for column in highest:
            gaps = shared.index[shared[column].isna() & top[column].notna()]
            ledger.record("changed", frame.index.isin(gaps), "missing, so the patient's other rows decide", column)
        frame.loc[shared.index, same + highest] = top
        differs = (top[same] > bottom[same]).reindex(frame.index, fill_value=False)
        if is_widespread(differs.any(axis=1)):
            ledger.refuse(
                differs.any(axis=1),
                f"rows with one ID in column {quoted(ledger.columns[PATIENT])} differ in "
                f"{', '.join(differs.columns[differs.any()])}. Keep one visit of each patient, or if that column is "
                "no patient ID, write patient = [] below [columns] in a mapping file.",
            )
        for column in same:
            ledger.record("dropped", differs[column][ledger.frame.index], "rows with one patient ID differ", column)
        later = ledger.frame[PATIENT].notna() & ledger.frame[PATIENT].duplicated()
        ledger.record("merged", later, f"into the patient's first row, with the highest {' and '.join(highest)}")
