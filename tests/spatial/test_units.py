"""Units of length, in files and in `--pixel-size`."""

import math

import pytest
from astropy import units

from brightcli.errors import ParameterError
from brightcli.spatial.pixel_size import parse_pixel_size
from brightcli.spatial.spacing import Spacing
from brightcli.spatial.units import METERS_PER_UNIT, UNIT_SPELLINGS, parse_length


@pytest.mark.parametrize("spelling", [*METERS_PER_UNIT, "pm", "angstrom", "micron", "nanometer", "meter"])
def test_lengths_match_astropy(spelling):
    imperial_units = {"in": units.imperial.inch, "ft": units.imperial.ft}
    expected = units.Quantity(2.5, imperial_units.get(spelling, spelling)).to_value("m")
    assert parse_length(2.5, spelling).convert_unit("m").value == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("spelling", [spelling for spelling in UNIT_SPELLINGS if spelling.isalpha()])
def test_files_and_pixel_size_interpret_a_spelling_equally(spelling):
    value, unit = parse_length(2.5, spelling)
    assert parse_pixel_size(f"2.5 {spelling}") == ((value,), unit)


@pytest.mark.parametrize(("value", "spelling"), [(1, "pixel"), (1, ""), (0, "m"), (-1, "m"), (math.nan, "m")])
def test_invalid_length_is_none(value, spelling):
    assert parse_length(value, spelling) is None


@pytest.mark.parametrize(
    ("text", "plane_count", "expected"),
    [
        ("0.5,0.25,3mm", 4, Spacing(3, 0.25, 0.5, "mm")),
        ("2 µm, 3 micron", 1, Spacing(None, 3, 2, "um")),
        ("1e-1m", 1, Spacing(None, 0.1, 0.1, "m")),
        ("2km", 4, Spacing(2, 2, 2, "km")),
    ],
)
def test_pixel_size_gives_the_spacing(text, plane_count, expected):
    assert parse_pixel_size(text).to_spacing(plane_count, "a.tif") == expected


@pytest.mark.parametrize(
    "text", ["1,1", "1mm,1um", "1nm,1pm", "0,5mm", "-1mm", "1,1,1,1mm", "mm", "nan mm", "1,1deg", "1Mm"]
)
def test_invalid_pixel_size_is_rejected(text):
    with pytest.raises(ParameterError, match="--pixel-size"):
        parse_pixel_size(text)


def test_volume_requires_a_z_size():
    with pytest.raises(ParameterError, match=r"a\.tif: is a volume"):
        parse_pixel_size("1,2mm").to_spacing(4, "a.tif")
