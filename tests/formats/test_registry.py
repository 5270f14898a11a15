"""The consistency of the driver table with itself and with the driver modules."""

import pytest

from brightcli import formats
from brightcli.formats.format_writer import FormatWriter
from brightcli.formats.registry import DRIVERS, UNSUPPORTED_FORMATS


def test_each_suffix_belongs_to_one_format():
    suffixes = [suffix for driver in DRIVERS for suffix in driver.suffixes] + list(UNSUPPORTED_FORMATS)
    assert len(suffixes) == len(set(suffixes))
    assert all(suffix.startswith(".") and suffix == suffix.lower() for suffix in suffixes)


@pytest.mark.parametrize("driver", DRIVERS, ids=lambda driver: driver.name)
def test_driver_module_implements_its_declaration(driver):
    module = driver.load_module()
    assert driver.signature or driver.is_selected_by_suffix
    assert callable(module.open_raster)
    assert issubclass(getattr(module, "Writer", object), FormatWriter) == (driver.write is not None)


@pytest.mark.parametrize(
    ("suffix", "kind", "expected"),
    [
        (".PNG", "mask", ".PNG"),
        (".png", "map", ".tif"),
        (".jpg", "image", ".jpg"),
        (".jpg", "mask", ".tif"),
        (".nii.gz", "map", ".nii.gz"),
        (".fits.fz", "map", ".fits"),
        (".lsm", "image", ".tif"),
        (".bmp", "image", ".tif"),
        ("", "labels", ".tif"),
    ],
)
def test_default_output_suffix_follows_the_capabilities(suffix, kind, expected):
    assert formats.select_output_suffix(suffix, kind) == expected
