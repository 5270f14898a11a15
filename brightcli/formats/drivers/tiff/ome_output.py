"""The OME-XML of an output."""

import math
from itertools import product
from typing import Any

import tifffile

from brightcli.formats.drivers.tiff.header import OmeImage, TiffHeader
from brightcli.formats.output_spec import OutputSpec
from brightcli.spatial.spacing import Spacing

_GEOMETRY_ATTRIBUTE_PREFIXES = ("DeltaT", "Position")


def build_ome_xml(spec: OutputSpec, axes: str, shape: tuple[int, ...], spacing: Spacing | None) -> bytes:
    """Return the description of an array with `axes` and `shape`. A leading R axis gives one Image per index.

    The XML has no UUID, which only a multi-file set needs, so it depends on neither the host nor the clock.
    """
    position_count = 1
    if axes.startswith("R"):
        position_count, axes, shape = shape[0], axes[1:], shape[1:]
    lengths = dict(zip(axes, shape, strict=True))
    sample_count = lengths.get("S", 1)
    separate_count, interleaved_count = (1, sample_count) if axes.endswith("S") else (sample_count, 1)
    page_count = math.prod(lengths.get(axis, 1) for axis in "TZC")
    stored_shape = (page_count, separate_count, 1, lengths["Y"], lengths["X"], interleaved_count)
    inputs = (spec.like.metadata.get_header(TiffHeader) or TiffHeader()).ome_images
    document = tifffile.OmeXml(Creator="brightcli", UUID="")
    for position in range(position_count):
        fields = _describe_geometry(spec, spacing)
        if "S" not in axes and spec.channel_names:
            fields["Channel"] = [{"Name": name} if name else {} for name in spec.channel_names]
        if len(inputs) == position_count:
            fields |= _describe_acquisition(spec, inputs[position], lengths)
        document.addimage(spec.dtype, shape, stored_shape, axes=axes, **fields)
    return document.tostring(declaration=True).replace(' UUID="urn:uuid:"', "", 1).encode()


def _describe_geometry(spec: OutputSpec, spacing: Spacing | None) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if time_step := spec.like.metadata.time_step:
        fields |= {"TimeIncrement": time_step, "TimeIncrementUnit": "s"}
    if spacing:
        for axis, size in (("Z", spacing.z), ("Y", spacing.y), ("X", spacing.x)):
            if size:
                fields[f"PhysicalSize{axis}"] = size
                fields[f"PhysicalSize{axis}Unit"] = spacing.unit.replace("u", "\N{MICRO SIGN}")
    return fields


def _describe_acquisition(spec: OutputSpec, source: OmeImage, lengths: dict[str, int]) -> dict[str, Any]:
    """Return the attributes of `source` that an output with the axis `lengths` keeps."""
    fields: dict[str, Any] = {}
    is_image = spec.kind == "image"
    if is_image:
        fields |= {"Name": source.name, "AcquisitionDate": source.acquisition_date}
        if len(source.channels) == lengths.get("C", 1):
            fields["Channel"] = source.channels
    # Planes do not correspond if the axes were renamed, or the time points were combined.
    has_same_planes = all(int(source.pixels.get(f"Size{axis}", 1)) == lengths.get(axis, 1) for axis in "TZ")
    if not (source.stage_position or (has_same_planes and source.planes)):
        return fields
    stack_lengths = {axis: length for axis, length in lengths.items() if axis in "TZC"}
    fields["Plane"] = []
    for indices in product(*map(range, stack_lengths.values())):
        coordinates = dict(zip(stack_lengths, indices, strict=True))
        key = tuple(coordinates.get(axis, 0) for axis in "TZC")
        plane = source.stage_position | (source.planes.get(key, {}) if has_same_planes else {})
        fields["Plane"].append(
            {name: plane[name] for name in plane if is_image or name.startswith(_GEOMETRY_ATTRIBUTE_PREFIXES)}
        )
    return fields
