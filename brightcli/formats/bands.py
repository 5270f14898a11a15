"""One image whose channels are separate files, on the finest of their grids."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from brightcli.blocks import Box, Source
from brightcli.errors import BrightcliError
from brightcli.formats.axes import AxisLayout, resolve_axes
from brightcli.formats.band_names import extract_band_names
from brightcli.formats.drivers.tiff.header import TiffHeader
from brightcli.formats.errors import wrap_read_errors
from brightcli.formats.grids import find_grid_mapping
from brightcli.formats.image import Image
from brightcli.formats.limits import check_dimensions
from brightcli.formats.metadata import Metadata
from brightcli.formats.raster import Index, Raster, RasterWindow
from brightcli.spatial.resampling import Interpolation, resample_source


def stack_bands(name: str, images: Iterable[Image], as_overlay: bool) -> Image:
    """Return the image `name` that has the channels of `images`, and that closes them.

    With `as_overlay`, resampling selects the nearest pixel instead of interpolating.

    Raises:
        BrightcliError: The frame counts differ, or an image cannot be mapped to the finest grid.
    """
    with ExitStack() as resources, wrap_read_errors(name):
        members = [resources.enter_context(image) for image in images]
        finest = _select_finest(members)
        frames = [
            _resample_frames(member, finest, "nearest" if as_overlay else "cubic") for member in members
        ]
        raster = _BandRaster(frames, np.result_type(*(member.dtype for member in members)))
        layout = AxisLayout(resolve_axes(raster, None, False, []), raster.shape)
        check_dimensions(layout.frame_count, layout.frame_shape)
        metadata = _merge_metadata(members, finest)
        return Image(name, finest.driver, raster, layout, metadata, resources.pop_all().close, members)


def _select_finest(members: Sequence[Image]) -> Image:
    finest = members[0]
    for member in members[1:]:
        if len(member.frames) != len(finest.frames):
            counts = f"{len(member.frames)} time points, but {finest.name} has {len(finest.frames)}"
            raise BrightcliError(f"has {counts}", member.name)
        if _is_finer(member, finest):
            finest = member
    return finest


def _resample_frames(member: Image, finest: Image, interpolation: Interpolation) -> Sequence[Source]:
    if member is finest or (mapping := find_grid_mapping(finest, member)) is None:
        return member.frames
    shape = finest.spatial_shape
    return [resample_source(frame, shape, mapping, interpolation=interpolation) for frame in member.frames]


def _is_finer(candidate: Image, current: Image) -> bool:
    """Return whether `candidate` has clearly smaller pixels. A located grid precedes one that is not."""
    mapping = find_grid_mapping(current, candidate)
    if mapping is None:
        return bool(candidate.georeference and not current.georeference)
    if callable(mapping):
        axis_count = 2 if current.spatial_shape[0] == 1 else 3
        center = np.divide(current.spatial_shape[::-1][:axis_count], 2)
        jacobian = mapping(center + np.eye(axis_count)) - mapping(center[None])
    else:
        jacobian = mapping[:-1, :-1]
    return bool(np.isfinite(jacobian).all() and abs(np.linalg.det(jacobian)) > 1.01)


def _merge_metadata(members: Sequence[Image], finest: Image) -> Metadata:
    """Return the geometry of `finest`, with the names and units of all channels."""
    header = finest.metadata.header
    metadata = replace(
        finest.metadata,
        nodata=finest.nodata if all(member.nodata == finest.nodata for member in members) else None,
        nodata_color=(),
        band_nodata={},
        infers_fill=False,
        channel_names={},
        band_units={},
        bayer_pattern=None,
        header=TiffHeader(allows_rgb=False) if isinstance(header, TiffHeader) else header,
        warnings=[],
    )
    member_names = extract_band_names([Path(member.name) for member in members])
    stored_names: list[str] = []
    derived_names: list[str] = []
    for member, name in zip(members, member_names, strict=True):
        for channel in range(member.channel_count):
            if units := member.metadata.band_units.get(channel):
                metadata.band_units[len(stored_names)] = units
            derived_names.append(name if member.channel_count == 1 else f"{name}_{channel + 1}")
            stored_names.append(member.metadata.channel_names.get(channel) or derived_names[-1])
    for names in (stored_names, derived_names):
        if len(set(names)) == len(names):
            metadata.channel_names = dict(enumerate(names))
            break
    return metadata


class _BandRaster(Raster):
    """The concatenated channels of `frames`, which has the sources of each member by time point."""

    def __init__(self, frames: Sequence[Sequence[Source]], dtype: np.dtype) -> None:
        channel_count = sum(sources[0].channel_count for sources in frames)
        shape = (len(frames[0]), channel_count, *frames[0][0].spatial_shape, 1)
        super().__init__("TCZYXS", shape, dtype, "mask")
        self._frames = frames

    def read(self, index: Index) -> RasterWindow:
        """Return all channels of one time point."""
        time, _, z, y, x = index
        box = Box((z.start, y.start, x.start), (z.stop, y.stop, x.stop))
        data = np.empty((self.shape[1], *box.shape), self.dtype)
        valid, start = None, 0
        for sources in self._frames:
            block = sources[time.start].read(box)
            channels = slice(start, start := start + len(block.data))
            values = block.fill_invalid(0)
            needs_rounding = values.dtype.kind == "f" and self.dtype.kind != "f"
            data[channels] = np.rint(values) if needs_rounding else values
            if block.valid is not None:
                valid = np.ones(data.shape, bool) if valid is None else valid
                valid[channels] = block.valid
        return RasterWindow(data[None, ..., None], None if valid is None else valid[None, ..., None])
