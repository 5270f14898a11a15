"""The world coordinates of a FITS image, and the meaning of its axes beyond the first two."""

import warnings
from typing import Any

import numpy as np

from brightcli.formats.metadata import Metadata

# The axis types of Rots et al. (2015).
_TIME_TYPES = ("TIME", "UTC", "TAI", "TT", "TDB", "TCB", "TCG", "GPS", "UT1", "MJD", "JD")


def classify_axis(header: Any, axis_number: int) -> str:
    """Return the `Raster` letter of a stack axis: T for time, C for polarization, and otherwise Q."""
    axis_type = _get_axis_type(header, axis_number)
    return "T" if axis_type in _TIME_TYPES else "C" if axis_type == "STOKES" else "Q"


def apply_wcs(header: Any, hdus: Any, shape: tuple[int, ...], metadata: Metadata) -> None:
    """Set the georeference and the axis coordinates of `metadata`, or warn that the WCS is invalid.

    `hdus` is the open file, which may have distortion tables. `shape` lists the slowest axis first.
    """
    types = {
        number: _get_axis_type(header, number) if f"CRVAL{number}" in header else ""
        for number in range(1, len(shape) + 1)
    }
    has_position = types[1] and types[2] and types[1] != types[2]
    # Two series are compared whatever their dates, and two single planes whatever their wavelengths.
    compared_axes = [
        number
        for number, axis_type in types.items()
        if number > 2 and axis_type and axis_type not in _TIME_TYPES and shape[-number] > 1
    ]
    if not (has_position or compared_axes):
        return
    from astropy.wcs import WCS

    from brightcli.spatial.sky import SkyGeoreference

    try:
        with warnings.catch_warnings(action="ignore"):
            for number in compared_axes:
                axis_wcs = WCS(header, hdus, naxis=[number])
                indices = np.arange(shape[-number])
                metadata.axis_coordinates[types[number]] = axis_wcs.wcs_pix2world(indices, 0)[0]
            if has_position:
                wcs = WCS(_remove_missing_tables(header, hdus), hdus, naxis=2)
                wcs.wcs.set()
                metadata.georeference = SkyGeoreference(wcs)
    except Exception as error:  # astropy raises many types on invalid cards; the pixels are still usable
        cause = str(error).strip().rpartition("\n")[2]
        metadata.warnings.append(f"the WCS is invalid, so positions are not compared: {cause}")


def _get_axis_type(header: Any, axis_number: int) -> str:
    return str(header.get(f"CTYPE{axis_number}", "")).split("-")[0].strip().upper()


def _remove_missing_tables(header: Any, hdus: Any) -> Any:
    """Return `header` without references to absent distortion tables, which cutouts often keep."""
    header = header.copy()
    for table_name, patterns in (
        ("WCSDVARR", ("CPDIS*", "DP1*", "DP2*")),
        ("D2IMARR", ("D2IM*", "AXISCORR*")),
    ):
        if table_name not in hdus:
            for pattern in patterns:
                del header[pattern]
    return header
