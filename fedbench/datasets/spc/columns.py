"""The columns that both registries are harmonized to, and that the generator produces."""

from fedbench.columns import Column

NO_YES = ("no", "yes")
HABIT = ("never", "former", "current")
HISTOLOGIES = ("adenocarcinoma", "squamous", "small cell", "large cell", "other specified", "unspecified")
INCOMES = ("<40000", "40000-49999", "50000-59999", "60000-74999", ">=75000")
PLACES = ("large metro", "medium metro", "small metro", "near metro", "remote")
OLDEST_BAND = 85


def _ordinal(name: str, levels: tuple[str, ...], unit: str = "") -> Column:
    return Column(name, "ordinal", levels, unit, may_be_unknown=True)


def _categorical(name: str, levels: tuple[str, ...] = NO_YES) -> Column:
    return Column(name, "categorical", levels, may_be_unknown=True)


COMMON = (
    # SEER releases age in five-year bands only, so both registries hold the middle of the band.
    Column("age", unit="years"),
    _categorical("sex", ("female", "male")),
    _categorical("laterality", ("right", "left", "both", "central")),
    _ordinal("size", ("<50", "50-99", "100-149", ">=150"), "mm"),
    _ordinal("nodes", ("0", "1-2", "3-6", "7-15", ">=16")),
    _ordinal("stage", ("0", "I", "II", "III", "IV")),
    _categorical("nodules"),
    _categorical("pleural_invasion"),
    _categorical("histology", HISTOLOGIES),
    _categorical("surgery"),
    _categorical("radiation"),
    _categorical("chemotherapy"),
)
TAIWAN_ONLY = (
    _categorical("egfr", ("wild type", "mutated")),
    _categorical("alk", ("negative", "positive")),
    _categorical("effusion"),
    _categorical("margin", ("clear", "close", "residual", "no surgery")),
    _ordinal("differentiation", ("well", "moderate", "poor", "undifferentiated")),
    _ordinal("bmi", ("<18.5", "18.5-23.9", "24-26.9", ">=27"), "kg/m2"),
    _categorical("smoking", HABIT),
    _categorical("betel_nut", HABIT),
    _categorical("alcohol", ("never", "former", "occasional", "habitual")),
)
SEER_ONLY = (
    _categorical("race", ("white", "black", "other")),
    _ordinal("income", INCOMES, "US dollars a year"),
    _ordinal("rural_urban", PLACES),
)
COLUMNS = {"taiwan": COMMON + TAIWAN_ONLY, "seer": COMMON + SEER_ONLY}
BY_NAME = {column.name: column for column in COMMON + TAIWAN_ONLY + SEER_ONLY}

# Where each band after the first begins.
SIZE_EDGES = (50, 100, 150)
NODE_EDGES = (1, 3, 7, 16)
BMI_EDGES = (18.5, 24, 27)
INCOME_EDGES = (40_000, 50_000, 60_000, 75_000)
