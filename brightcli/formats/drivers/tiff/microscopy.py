"""The pixel size, time step and channel names of ImageJ, OME and LSM files."""

import math
from typing import Any

from tifffile import RESUNIT

from brightcli.formats.drivers.tiff.header import ImageJHeader, OmeImage
from brightcli.formats.metadata import Metadata
from brightcli.spatial.spacing import Spacing
from brightcli.spatial.units import METERS_PER_UNIT, Length, parse_duration, parse_length

_X_RESOLUTION_TAG = 282
_Y_RESOLUTION_TAG = 283
_RESOLUTION_UNIT_TAG = 296
# Resolution tags that give a larger pixel are a print setting, not a calibration.
_MAX_PIXEL_SIZE_CM = 1e-3
# Programs write these resolutions when the pixel size is unknown.
_DEFAULT_DPI_VALUES = (72, 96, 150, 300)
_IMAGEJ_AXIS_KEYS = ("finterval", "tunit", "fps", "xorigin", "yorigin", "zorigin")
_IMAGEJ_DISPLAY_KEYS = ("mode", "LUTs")
_IMAGEJ_UNIT_KEYS = ("cf", "c0", "c1", "c2", "c3", "c4", "vunit", "zeroclip")


def apply_microscopy_metadata(
    tiff: Any, page: Any, ome: OmeImage | None, metadata: Metadata
) -> ImageJHeader | None:
    """Set the spacing, time step and channel names of `metadata`, and return ImageJ's other fields.

    Args:
        tiff: A `tifffile.TiffFile`.
        page: The page that has the resolution tags.
        ome: The OME metadata of the image, which takes precedence.
        metadata: The metadata to update.
    """
    y_size, x_size = (_invert_resolution(page, code) for code in (_Y_RESOLUTION_TAG, _X_RESOLUTION_TAG))
    spacing, imagej = None, None
    channel_names: tuple[str, ...] = ()
    if tiff.is_imagej:
        fields = tiff.imagej_metadata or {}
        imagej, spacing = _parse_imagej(fields, y_size, x_size)
        channel_names = _parse_imagej_channel_names(fields)
        metadata.time_step = parse_duration(float(fields.get("finterval", 0)), str(fields.get("tunit", "s")))
    if spacing and _is_default_resolution(spacing):
        spacing = None
    is_in_centimeters = page.tags.valueof(_RESOLUTION_UNIT_TAG) == RESUNIT.CENTIMETER
    if not spacing and not ome and is_in_centimeters and x_size <= _MAX_PIXEL_SIZE_CM:
        spacing = _create_spacing(None, parse_length(y_size * 1e4, "um"), parse_length(x_size * 1e4, "um"))
    if ome:
        spacing = parse_ome_spacing(ome) or spacing
        channel_names = tuple(channel.get("Name", "") for channel in ome.channels)
        time_step, time_unit = ome.pixels.get("TimeIncrement", 0), ome.pixels.get("TimeIncrementUnit", "s")
        metadata.time_step = parse_duration(float(time_step), time_unit) or metadata.time_step
    elif tiff.is_lsm:
        sizes = (parse_length(tiff.lsm_metadata[f"VoxelSize{axis}"] * 1e6, "um") for axis in "ZYX")
        spacing = _create_spacing(*sizes) or spacing
    metadata.spacing = spacing
    metadata.channel_names = metadata.channel_names or dict(enumerate(channel_names))
    return imagej


def _invert_resolution(page: Any, tag_code: int) -> float:
    """Return the size of a pixel in resolution units, or 0 if the tag is missing or invalid."""
    rational = page.tags.valueof(tag_code)
    pixel_count, unit_count = rational if isinstance(rational, tuple) and len(rational) == 2 else (0, 0)
    return float(unit_count / pixel_count) if pixel_count else 0.0


def _parse_imagej(
    fields: dict[str, Any], y_size: float, x_size: float
) -> tuple[ImageJHeader, Spacing | None]:
    header = ImageJHeader(
        axis_fields={key: fields[key] for key in _IMAGEJ_AXIS_KEYS if key in fields},
        display_fields={key: fields[key] for key in _IMAGEJ_DISPLAY_KEYS if key in fields},
        unit_fields={key: fields[key] for key in _IMAGEJ_UNIT_KEYS if key in fields},
    )
    unit = str(fields.get("unit", ""))
    # ImageJ omits a Z spacing of 1, and the units of Y and Z if they equal that of X.
    spacing = _create_spacing(
        parse_length(abs(float(fields.get("spacing", 1))), str(fields.get("zunit", unit))),
        parse_length(y_size, str(fields.get("yunit", unit))),
        parse_length(x_size, unit),
    )
    return header, spacing


def _parse_imagej_channel_names(fields: dict[str, Any]) -> tuple[str, ...]:
    """Return the first line of each channel's label, if all planes of that channel have the same one."""
    labels, channel_count = fields.get("Labels", ()), int(fields.get("channels", 1))
    lines = [str(label).partition("\n")[0] for label in ([labels] if isinstance(labels, str) else labels)]
    names = lines[:channel_count]
    return tuple(names) if lines == names * (len(lines) // channel_count) else ()


def parse_ome_spacing(image: OmeImage) -> Spacing | None:
    """Return the physical pixel size of `image`, if it has one."""
    pixels = image.pixels
    sizes = (
        parse_length(float(pixels.get(f"PhysicalSize{axis}", 0)), pixels.get(f"PhysicalSize{axis}Unit", "um"))
        for axis in "ZYX"
    )
    return _create_spacing(*sizes)


def _is_default_resolution(spacing: Spacing) -> bool:
    dpi = METERS_PER_UNIT["in"] / spacing.convert_unit("m").x
    return any(math.isclose(dpi, default, rel_tol=5e-4) for default in _DEFAULT_DPI_VALUES)


def _create_spacing(z: Length | None, y: Length | None, x: Length | None) -> Spacing | None:
    """Return the spacing in the unit of `x`, or None if `x` or `y` is missing."""
    if x is None or y is None:
        return None
    z_size = None if z is None else z.convert_unit(x.unit).value
    return Spacing(z_size, y.convert_unit(x.unit).value, x.value, x.unit)
