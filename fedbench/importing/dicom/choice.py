"""The choice of a study's series for each channel."""

import re
import shlex
from collections.abc import Mapping, Sequence

from fedbench.datasets.scans.named_files import CHANNELS
from fedbench.importing.dicom.series import DicomSeries, Exam
from fedbench.utils.errors import FedbenchError, listed, unknown_name
from fedbench.utils.progress import log

HIGH_B = 1000
"""PI-CAI's least."""
_TITLES = {"t2w": "axial T2", "adc": "ADC", "hbv": "high-b diffusion"}
_ADC = re.compile(r"adc|apparent")
_OTHER_MAP = re.compile(r"eadc|expon|(?<![a-z])(exp|fa|colfa|tensor)(?![a-z])")
_DIFFUSION = re.compile(r"dwi|diff|ep2d|bval|trace|hbv")
_NOT_PLAIN_T2 = re.compile(r"t2 ?\*|star|map|(?<![a-z])(loc|locali[sz]er|scout|survey)(?![a-z])")


def choose(
    exams: Mapping[str, Exam], chosen: Mapping[str, str]
) -> tuple[dict[str, tuple[DicomSeries, ...]], dict[str, list[str]]]:
    """Each sound study's series for `CHANNELS`, and the doubts about each other study.

    `chosen` names a series by its number, or by words of its description. Its keys are `CHANNEL`, for every study
    that has such a series, or `CASE:CHANNEL`.
    """
    for key, words in chosen.items():
        case, _, channel = key.rpartition(":")
        if channel not in CHANNELS:
            raise unknown_name("channel", channel, CHANNELS)
        if case and case not in exams:
            raise unknown_name("DICOM study", case, exams)
        if not case and len(exams) != 1 and not any(_named(str(words), exam.series) for exam in exams.values()):
            raise FedbenchError(f"No study has a DICOM series {words!r}. Run without --series {key} to see theirs.")
    found, doubts = {}, {}
    for case, exam in exams.items():
        series, own = exam.series, list(exam.faults)
        picked = []
        for channel in CHANNELS if not own else ():
            key = f"{case}:{channel}" if len(exams) > 1 else channel
            try:
                name = chosen.get(f"{case}:{channel}") or chosen.get(key)
                picked.append(one := _pick(channel, series, key, name, chosen.get(channel)))
                if one.contrast.series_uid in exam.unplaced:
                    raise FedbenchError(exam.unplaced[one.contrast.series_uid])
                one.ordered()
                if channel != "t2w" and name is None:
                    _check_ends(one, series, key)
            except FedbenchError as error:
                own.append(str(error))
        if len({frame.reference for one in picked for frame in one.frames} - {""}) > 1:
            own.append(
                f"{listed(list(map(str, picked)))} are in different frames of reference, so their positions cannot be "
                "compared. Export series of one sitting, or register them and save them as volumes."
            )
        if own:
            doubts[case] = list(dict.fromkeys([*own, *exam.unplaced.values()]))
        else:
            found[case] = tuple(picked)
    return found, doubts


def _pick(channel: str, series: Sequence[DicomSeries], key: str, name: str | None, for_all: str | None) -> DicomSeries:
    """The channel's series. `name` is given for this study, and `for_all` for every study."""
    fitting = [one for one in series if _channel_of(one) == channel]
    if name is not None:
        if not (fitting := _named(str(name), series)):
            raise FedbenchError(f"there is no series {name!r}. It has {_names(series)}.")
    elif for_all is not None:
        # Numbers differ between studies, so a number only chooses among the series that may be the channel.
        among = fitting if str(for_all).isdecimal() and fitting else series
        fitting = _named(str(for_all), among) or fitting
    flaws = {one: flaw for one in fitting if (flaw := _flaw(channel, one))}
    if flaws and len(flaws) == len(fitting):
        best = _best(channel, fitting)
        if name is None or not str(name).isdecimal():
            raise FedbenchError(" ".join(flaws[one] for one in best))
        log.warning("Taken because --series names it: %s", flaws[best[0]])
    else:
        best = _best(channel, [one for one in fitting if one not in flaws])
    if len(best) == 1:
        return best[0]
    remedy = f"Name one with --series {shlex.quote(f'{key}=NUMBER')}, or with words of its description."
    if best:
        raise FedbenchError(f"several series may be the {_TITLES[channel]}: {_names(best)}. {remedy}")
    raise FedbenchError(f"there is no series of {_TITLES[channel]}. It has {_names(series)}. {remedy}")


def _named(name: str, series: Sequence[DicomSeries]) -> list[DicomSeries]:
    if name.isdecimal():
        return [one for one in series if one.contrast.number == name]
    return [one for one in series if name.lower() in one.contrast.description.lower()]


def _names(series: Sequence[DicomSeries]) -> str:
    return listed(sorted(map(str, series)), 30) or "no other"


def _channel_of(series: DicomSeries) -> str | None:
    """The channel of the series' kind. Diffusion images of any b-value are `hbv`."""
    contrast = series.contrast
    description, kind = contrast.description.lower(), " ".join(contrast.image_type).lower()
    text = f"{description} {kind}"
    if not series.is_axial:
        return None
    if not (contrast.b_value or _DIFFUSION.search(text) or _ADC.search(text)):
        return "t2w" if "t2" in description and not _NOT_PLAIN_T2.search(description) else None
    if _OTHER_MAP.search(text):
        return None
    if _ADC.search(kind) or (_ADC.search(description) and not re.search("trace|bval", kind)):
        return "adc"
    return "hbv" if contrast.b_value is not None or re.search("bval|hbv", text) else None


def _best(channel: str, series: list[DicomSeries]) -> list[DicomSeries]:
    """Return the channel's best series: of diffusion images, those of the highest b-value, and of these the trace."""
    # One number may hold the ADC beside the images that it was made from.
    series = [one for one in series if _channel_of(one) == channel] or series
    if channel != "hbv":
        return series
    if series and None not in (b_values := [one.contrast.b_value for one in series]):
        series = [one for one in series if one.contrast.b_value == max(value or 0 for value in b_values)]
    return [one for one in series if not one.repeats_a_place] or series


def _flaw(channel: str, series: DicomSeries) -> str:
    """Why a series of the right kind cannot be the channel, with the remedy, or an empty text."""
    if channel == "t2w" and series.contrast.is_fat_suppressed:
        return f"{series} is a fat-suppressed, inversion-recovery or Dixon scan. Export a plain T2."
    if channel == "hbv" and series.contrast.b_value is not None and series.contrast.b_value < HIGH_B:
        return (
            f"{series} is below the b-value of {HIGH_B:,} that PI-CAI needs. "
            "Export a higher one, which the scanner can also calculate."
        )
    return ""


def _check_ends(one: DicomSeries, series: Sequence[DicomSeries], key: str) -> None:
    """Refuse a diffusion series that lacks a first or last slice, which the others of its acquisition show."""
    around = [
        other
        for other in series
        if other is not one and _channel_of(other) in ("adc", "hbv") and one.lies_within(other)
    ]
    if around and not any(other.lies_within(one) for other in around):
        raise FedbenchError(
            f"{one} has {len(one.frames)} slices, and lacks some that {around[0]} has. Export it again, or if it is "
            f"whole, say so with --series {shlex.quote(f'{key}={one.contrast.number}')}."
        )
