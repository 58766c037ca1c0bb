"""A prostate study's T2, ADC and high-b series, found among the DICOM files that a scanner exports.

Only pixels and geometry are taken. A study is named after its folder, and a series by its number and description.
"""

from fedbench.importing.dicom.choice import choose
from fedbench.importing.dicom.series import DicomSeries, Exam, find_exams

__all__ = ["DicomSeries", "Exam", "choose", "find_exams"]
