"""The report says what was done to a file. pandas 2 must add no warnings of its own."""

import pytest

from fedbench.importing.biopsies import harmonize


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("faulty", ["old;5;30;3;3+4", "60;5;30;three or so;3+4"])
def test_fields_are_read_quietly_after_a_row_is_dropped(text_file, faulty):
    rows = [f"{age};5;30;3;3+4" for age in range(60, 70)]
    frame, _ = harmonize(text_file("Age;PSA;Volume;PI-RADS;Gleason", *rows, faulty))
    assert len(frame) == len(rows)
