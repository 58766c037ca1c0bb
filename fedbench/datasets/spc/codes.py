"""What the two registries code alike: site, morphology, size, nodes, stage and surgery."""

import re
from bisect import bisect_right
from collections.abc import Callable

from fedbench.datasets.spc.columns import BY_NAME, NODE_EDGES, OLDEST_BAND, SIZE_EDGES
from fedbench.reading.cells import Notation, Reader, Unreadable, Value, each, whole_number
from fedbench.reading.ledger import KeptRows
from fedbench.reading.schema import Field, Several, Step
from fedbench.reading.steps import Exclude, Require

# ICD-O-3 morphology, as inclusive ranges. Any other code is "other specified".
_HISTOLOGY = {
    "adenocarcinoma": (
        *((8140, 8147), (8211, 8211), (8230, 8231), (8250, 8265), (8310, 8310), (8323, 8323), (8333, 8333)),
        *((8480, 8490), (8550, 8552), (8570, 8574), (8576, 8576)),
    ),
    "squamous": ((8050, 8078), (8083, 8084)),
    "small cell": ((8041, 8045),),
    "large cell": ((8012, 8014),),
    "unspecified": ((8000, 8005), (8010, 8011), (8046, 8046)),
}
_STAGE = re.compile(r"(?:stage ?)?(0|iv|i{1,3}|[1-4])(?:[abc][1-3]?|(?<=0)is)? ?(?:nos)?")
_NO_STAGE = ("unk stage", "not applicable", "88", "99", "888", "999", "bbb", "dms code 90 (invalid inputs)")
YES_OR_NO = each("no", "no", "n", "false", "否", "無") | each("yes", "yes", "y", "true", "是", "有")
ZEROS_RESTORED = "leading zeros were restored"


def feature(name: str, read: Reader, *headers: str, several: Several = "refuse") -> Field:
    return Field.of(BY_NAME[name], read, *headers, several=several)


def band(name: str, edges: tuple[float, ...], number: float) -> str:
    return BY_NAME[name].levels[bisect_right(edges, number)]


def middle_of_age_band(years: float) -> float:
    return min(years, OLDEST_BAND) // 5 * 5 + 2.5


def coded(what: str, low: int, high: int) -> Callable[[Callable[[int], Value]], Reader]:
    """Return a decorator that makes a reader of a function of a whole number. It reads `035` and `35` alike."""

    def decorate(meaning: Callable[[int], Value]) -> Reader:
        def read(text: str, notation: Notation) -> Value:
            if notation.factor != 1:
                raise Unreadable(f"is read as {what}, which takes no other unit")
            code = whole_number(text)
            if code is None or not low <= code <= high:
                raise Unreadable(f"is not a known code ({what}, from {low} to {high})")
            return meaning(code)

        return read

    return decorate


@coded("a size in mm", 0, 999)
def size(code: int) -> Value:
    if 990 <= code <= 995:  # microscopic, or under 1 to 5 cm
        return band("size", SIZE_EDGES, 0)
    return None if code == 888 or code >= 996 else band("size", SIZE_EDGES, code)


@coded("a count of nodes", 0, 99)
def nodes(code: int) -> Value:
    if code in (91, 92, 93, 94, 96):
        raise Unreadable("is not a known code (00 to 90, 95, 97, 98, 99)")
    return None if code > 90 else band("nodes", NODE_EDGES, code)


@coded("months", 0, 9999)
def months(code: int) -> Value:
    return None if code == 9999 else code


def histology(text: str, notation: Notation) -> Value:
    found = re.fullmatch(r"(?:m-?)?([89]\d{3})(?:[.,]0|/?\d)?(?::.*)?", text)
    if not found:
        raise Unreadable("is not a known code (an ICD-O-3 morphology, such as 8140)")
    code = int(found[1])
    groups = (group for group, ranges in _HISTOLOGY.items() if any(low <= code <= high for low, high in ranges))
    return next(groups, "other specified")


def stage(text: str, notation: Notation) -> Value:
    """The editions of AJCC differ most in their substages, so only the stage is kept. Occult cancer counts as 0."""
    number = whole_number(text)
    text = text if number is None else str(number)
    if text in _NO_STAGE:
        return None
    if text in ("occult", "occult carcinoma", "oc"):
        return "0"
    if not (found := _STAGE.fullmatch(text)):
        raise Unreadable("is not a known code (an AJCC stage group, such as IIA or 2A)")
    return BY_NAME["stage"].levels[int(found[1])] if found[1].isdigit() else found[1].upper()


def surgery(text: str, notation: Notation) -> Value:
    """Two digits. Newer editions add a third, which divides them further, and SEER's put a letter in front."""
    if text in YES_OR_NO:
        return YES_OR_NO[text]
    longer = re.fullmatch(r"[ab](\d\d)\d|([1-9]\d)\d(?:[.,]0)?", text)
    code = int(longer[1] or longer[2]) if longer else whole_number(text)
    if code is None or not (code in (0, 1, 98, 99) or 10 <= code <= 90):
        raise Unreadable("is not a known code (00 none, 10 to 90 an operation, 98, 99; or yes or no)")
    return None if code >= 98 else "yes" if code else "no"


def is_lung(text: str, notation: Notation) -> Value:
    """A bare 34 is what a spreadsheet leaves of 34.0. It cannot be C03.4 without its zero, which is no site."""
    if not (found := re.fullmatch(r"c?(\d\d)[.,]?\d(?:\W.*)?|c(\d\d)|(\d\d)", text)):
        raise Unreadable("is not a known code (an ICD-O-3 site, such as C34.1)")
    return "34" in found.groups()


def keep_lung(ledger: KeptRows) -> None:
    if not ledger.columns.get("site"):
        ledger.notes.append("The file has no primary site, so every row was taken to be a lung cancer.")
        return
    ledger.record("dropped", ledger.frame.site == 0, "not a lung cancer")
    Require(("site",))(ledger)


def survival_rule(min_survival: int) -> tuple[Step, ...]:
    if not min_survival:
        return ()
    return (
        Exclude("survival unknown", lambda f: f.survival.isna()),
        Exclude(f"survived under {min_survival} months", lambda f: f.survival < min_survival),
    )
