"""Where each of the 14 cohorts comes from. Study, years and PI-RADS version are from Kazlouski et al. 2025, table 1."""

from fedbench.datasets.base import SiloCard

_MEDIAN_VOLUME = "Missing volumes were filled with the cohort's median, before any split."
_OTHER_VOLUME = "A missing MRI volume was replaced by the source's other volume."
_WEIGHT = "Prostate weight stands in for volume."


def _twins(count: int) -> str:
    return f"Rows that repeat another: {count}. Such twins can fall on both sides of a split."


def _card(title: str, country: str, study: str, years: str, pirads: str, source: str, *notes: str) -> SiloCard:
    facts = {"country": country, "study": study, "years": years, "PI-RADS version": pirads, "source": source}
    return SiloCard(title, facts, notes)


# fmt: off
COHORTS = {
    "es": _card(
        "Spain", "Spain", "Morote et al. 2024", "2021–2022", "2.0", "Harvard Dataverse, doi:10.7910/DVN/DAZPCX",
        _twins(4),
    ),
    "kr1": _card(
        "Korea1", "South Korea", "Lee et al. 2020", "2014–2018", "2.0", "Harvard Dataverse, doi:10.7910/DVN/R35JV9",
        "From the same hospital as kr2. The benchmark joins them as kr, in which one row repeats another.",
    ),
    "kr2": _card(
        "Korea2", "South Korea", "Nam et al. 2023", "2019–2021", "2.1", "Harvard Dataverse, doi:10.7910/DVN/P5LVV9",
        "From the same hospital as kr1.", _MEDIAN_VOLUME,
    ),
    "de1": _card(
        "Germany1", "Germany", "Klingebiel et al. 2022", "2014–2019", "2.1", "Zenodo 6834906",
        "Of the source's 785 patients, 11 with no PSA are excluded.", _MEDIAN_VOLUME, _twins(4),
    ),
    "ch2": _card("China2", "China", "Pan et al. 2021", "2018–2020", "2.0", "figshare 16609681"),
    "ch1": _card("China1", "China", "Zhang et al. 2019", "2013–2015", "1.0", "Mendeley Data 5sxfpyzmx4", _OTHER_VOLUME),
    "us2": _card(
        "USA2", "United States", "Rastinehad et al. 2015", "2012–2014", "2.0", "figshare 1612831", _OTHER_VOLUME
    ),
    "us1": _card(
        "USA1", "United States", "Meza et al. 2022", "2014–2021", "1.0, 2.0, 2.1", "figshare 20336747",
        "No patient has PI-RADS 2.", _twins(10),
    ),
    "nl": _card(
        "Netherlands", "Netherlands", "Zhang et al. 2019", "2013–2015", "1.0", "Mendeley Data 5sxfpyzmx4", _OTHER_VOLUME
    ),
    "it": _card(
        "Italy", "Italy", "Martorana et al. 2017", "2014–2016", "2.0", "Mendeley Data 9x87km32n6",
        "Lesions were reduced to patients by the highest PI-RADS.", _OTHER_VOLUME,
    ),
    "de2": _card("Germany2", "Germany", "Radtke et al. 2019", "2010–2012", "2.0", "figshare 9733748", _twins(2)),
    "gb": _card("UK", "United Kingdom", "Radtke et al. 2019", "2010–2012", "2.0", "figshare 9733748"),
    "fi": _card(
        "Finland", "Finland", "Eineluoto et al. 2017", "2006–2015", "1.0", "figshare 5736456",
        "Excluded from the benchmark: men on active surveillance, and none is positive.", "Some have PI-RADS 0.",
        _WEIGHT,
    ),
    "tk": _card(
        "Türkiye", "Türkiye", "Senel et al. 2023", "2019–2022", "2.0", "figshare 20739085",
        "Excluded from the benchmark: every patient has PI-RADS 3.", _WEIGHT,
    ),
}
# fmt: on
