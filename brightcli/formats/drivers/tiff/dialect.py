"""The selection of plain, ImageJ or OME-TIFF for an output, with its axis order and tags."""

import math
from typing import Any, Literal, NamedTuple

from tifffile import EXTRASAMPLE

from brightcli.formats.axes import BLOCK_AXES, AxisLayout
from brightcli.formats.drivers.tiff.header import (
    CFA_COLORS,
    CFA_PATTERN_TAG,
    CFA_SHAPE_TAG,
    GDAL_METADATA_TAG,
    GDAL_NODATA_TAG,
    TiffHeader,
)
from brightcli.formats.drivers.tiff.ome_output import build_ome_xml
from brightcli.formats.format_writer import WriteRequest
from brightcli.formats.gdal_metadata import serialize_gdal_items
from brightcli.formats.metadata import TiffTag
from brightcli.formats.output_spec import OutputSpec
from brightcli.spatial.spacing import Spacing

type Dialect = Literal["plain", "imagej", "ome"]

# The range of 32-bit offsets, minus space for the IFDs.
MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**27
_IMAGEJ_DTYPES = ("uint8", "uint16", "float32")
_OME_DTYPES = (*_IMAGEJ_DTYPES, "int8", "int16", "int32", "uint32", "float64")


class TiffPlan(NamedTuple):
    """The structure of a TIFF output.

    Attributes:
        layout: The stored axes. The last three are rows, columns and interleaved samples.
        file_options: Keyword arguments of `tifffile.TiffWriter`.
        page_options: Keyword arguments of `tifffile.TiffWriter.write`.
    """

    layout: AxisLayout
    file_options: dict[str, Any]
    page_options: dict[str, Any]


def plan_tiff(request: WriteRequest, has_alpha: bool) -> TiffPlan:
    """Return the structure that is closest to the input's. With `has_alpha`, the last sample is alpha."""
    spec, like = request.spec, request.spec.like
    header = like.metadata.get_header(TiffHeader) or TiffHeader()
    sample_count = spec.channel_count + has_alpha
    # GDAL reads only the samples of one page as bands.
    uses_samples = sample_count > 1 and (
        like.channels_are_samples or like.channel_count == 1 or bool(like.metadata.geotiff_tags) or has_alpha
    )
    is_interleaved = uses_samples and (like.axes.endswith("C") or like.channel_count == 1)
    is_rgb = uses_samples and spec.channel_count == 3 and spec.kind == "image" and header.allows_rgb
    has_imagej_samples = not uses_samples or (
        is_rgb and is_interleaved and not has_alpha and spec.dtype == "uint8"
    )
    stack = _list_stack_axes(spec, include_channels=not uses_samples)
    dialect = _select_dialect(request, header, {letter for letter, _ in stack}, has_imagej_samples)
    if dialect == "imagej":
        stack.sort(key=lambda axis: "TZC".index(axis[0]))
    stack.sort(key=lambda axis: axis[0] != "R")
    plane = list(zip("YX", like.spatial_shape[1:], strict=True))
    samples = [("S", sample_count)] if uses_samples else []
    axis_lengths = [*stack, *plane, *samples] if is_interleaved else [*stack, *samples, *plane]
    axes, shape = "".join(letter for letter, _ in axis_lengths), tuple(length for _, length in axis_lengths)
    page_options: dict[str, Any] = {
        "shape": shape,
        "dtype": spec.dtype,
        "photometric": "rgb" if is_rgb else "minisblack",
        "software": "brightcli",
        "extratags": _build_extra_tags(request, dialect),
        **_build_description_options(dialect, axes, shape, request, header),
    }
    if uses_samples:
        page_options["planarconfig"] = "contig" if is_interleaved else "separate"
        extra_bands = [EXTRASAMPLE.UNSPECIFIED] * (spec.channel_count - (3 if is_rgb else 1))
        page_options["extrasamples"] = extra_bands + [EXTRASAMPLE.UNASSALPHA] * has_alpha
    axes = axes.replace("S", "C")
    layout = AxisLayout(axes, shape) if is_interleaved else AxisLayout(axes + "-", (*shape, 1))
    return TiffPlan(layout, {"imagej": dialect == "imagej", "ome": False}, page_options)


def _list_stack_axes(spec: OutputSpec, include_channels: bool) -> list[tuple[str, int]]:
    """Return the letter and length of each axis across pages, in the input's order."""
    like = spec.like
    lengths = dict(zip(like.axes, like.stored_shape, strict=True))
    if spec.frame_count != len(like.frames):
        lengths = {"T": spec.frame_count} | {key: lengths[key] for key in lengths if key in BLOCK_AXES}
    lengths["C"] = spec.channel_count if include_channels else 1
    return [(letter, length) for letter, length in lengths.items() if length > 1 and letter not in "YX"]


def _select_dialect(
    request: WriteRequest, header: TiffHeader, stack_axes: set[str], has_imagej_samples: bool
) -> Dialect:
    spec, metadata = request.spec, request.spec.like.metadata
    has_imagej_fields = header.imagej or _get_imagej_unit_fields(request)
    if not stack_axes <= set("RTZC"):
        return "plain"
    ome_if_supported: Dialect = "ome" if spec.dtype.name in _OME_DTYPES else "plain"
    if spec.suffix.startswith(".ome") or header.ome_images or "R" in stack_axes:
        return ome_if_supported
    if metadata.geotiff_tags or not (stack_axes or metadata.spacing or has_imagej_fields):
        return "plain"
    if has_imagej_samples and spec.dtype.name in _IMAGEJ_DTYPES and spec.byte_count < MAX_CLASSIC_TIFF_BYTES:
        return "imagej"
    return ome_if_supported


def _get_imagej_unit_fields(request: WriteRequest) -> dict[str, object]:
    header = request.units.get_header(TiffHeader)
    return header.imagej.unit_fields if header and header.imagej else {}


def _build_description_options(
    dialect: Dialect, axes: str, shape: tuple[int, ...], request: WriteRequest, header: TiffHeader
) -> dict[str, Any]:
    """Return the description and resolution arguments of `tifffile.TiffWriter.write`."""
    spec = request.spec
    spacing = None if spec.like.metadata.geotiff_tags else spec.like.metadata.spacing
    if dialect == "imagej":
        return _build_imagej_options(axes, request, header, spacing)
    options: dict[str, Any] = {"metadata": None}
    if dialect == "ome":
        options["description"] = build_ome_xml(spec, axes, shape, spacing)
    elif not set(axes) <= set("YXS"):
        options["metadata"] = {"axes": axes}
    if spacing:
        spacing = spacing.convert_unit("cm")
        options |= {"resolution": (1 / spacing.x, 1 / spacing.y), "resolutionunit": "centimeter"}
    return options


def _build_imagej_options(
    axes: str, request: WriteRequest, header: TiffHeader, spacing: Spacing | None
) -> dict[str, Any]:
    spec = request.spec
    fields: dict[str, object] = {"axes": axes, **_get_imagej_unit_fields(request)}
    if header.imagej:
        fields |= header.imagej.axis_fields
        if spec.kind == "image" and "C" in axes:
            fields |= header.imagej.display_fields
    elif time_step := spec.like.metadata.time_step:
        fields["finterval"] = time_step
    if "S" not in axes and (names := spec.channel_names):
        fields["Labels"] = list(names) * spec.frame_count * spec.like.spatial_shape[0]
    if not spacing:
        return {"metadata": fields}
    # Readers default a missing Z spacing to 1, so an unknown one is written as 0.
    fields |= {"unit": spacing.unit, "spacing": spacing.z or (0 if "Z" in axes else 1)}
    return {"metadata": fields, "resolution": (1 / spacing.x, 1 / spacing.y)}


def _build_extra_tags(request: WriteRequest, dialect: Dialect) -> list[TiffTag]:
    spec, like = request.spec, request.spec.like
    tags = list(like.metadata.geotiff_tags)
    declares_nan = (
        spec.kind != "image" or like.nodata is not None or like.validity_source or like.metadata.infers_fill
    )
    if request.nodata is not None and (declares_nan or not math.isnan(request.nodata)):
        tags.append(TiffTag(GDAL_NODATA_TAG, "s", 0, repr(request.nodata)))
    band_properties = [
        dict(request.units.band_units.get(channel, {})) for channel in range(spec.channel_count)
    ]
    for properties, name in zip(band_properties, spec.channel_names, strict=False):
        if name and (dialect == "plain" or like.channels_are_samples):
            properties["description"] = name
    if xml := serialize_gdal_items(band_properties, request.provenance):
        tags.append(TiffTag(GDAL_METADATA_TAG, "s", 0, xml.encode()))
    if spec.kind == "image" and like.bayer_pattern:
        colors = bytes(map(CFA_COLORS.index, like.bayer_pattern))
        tags += [TiffTag(CFA_SHAPE_TAG, "H", 2, (2, 2)), TiffTag(CFA_PATTERN_TAG, "B", 4, colors)]
    return tags
