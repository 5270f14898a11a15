"""An open image file: its metadata, and one block source per frame."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np

from brightcli.blocks import Array, Block, Box, Source, create_finite_block, get_runtime
from brightcli.errors import BrightcliError
from brightcli.formats.axes import AxisLayout, get_file_axis_order
from brightcli.formats.base import Driver
from brightcli.formats.errors import wrap_read_errors
from brightcli.formats.fill import UntaggedFillDetector, match_all_channels
from brightcli.formats.metadata import Metadata
from brightcli.formats.raster import Raster, ValiditySource, cast_nodata
from brightcli.formats.registry import split_selector
from brightcli.spatial.spacing import Spacing


class FrameSource(Source):
    """One time point of a file. This class converts nodata values, fill and alpha to a validity mask.

    Attributes:
        fill_detector: The detector of untagged fill, if the file is a georeferenced raster without nodata.
    """

    def __init__(
        self, raster: Raster, layout: AxisLayout, frame_index: int, metadata: Metadata, name: str
    ) -> None:
        is_float16 = raster.dtype.kind == "f" and raster.dtype.itemsize == 2
        dtype = np.dtype(np.float32) if is_float16 else raster.dtype.newbyteorder("=")
        super().__init__(layout.frame_shape, dtype, name)
        self._raster = raster
        self._layout = layout
        self._frame_index = frame_index
        self._nodata = cast_nodata(metadata.nodata, raster.dtype)
        self._band_nodata = {
            channel: cast_nodata(value, raster.dtype)
            for channel, value in metadata.band_nodata.items()
            if channel < self.channel_count
        }
        self._nodata_color = metadata.nodata_color
        self.fill_detector: UntaggedFillDetector | None = None
        if metadata.infers_fill:
            self.fill_detector = UntaggedFillDetector(
                lambda box: self._read_samples(box)[0], self.spatial_shape
            )

    def read(self, box: Box) -> Block:
        """Return the pixels in `box`. Raise `BrightcliError` if they cannot be decoded."""
        block, alpha = self.read_with_alpha(box)
        if alpha is None or (is_visible := alpha > 0).all():
            return block
        if 1 < len(is_visible) < self.channel_count:
            is_visible = is_visible.repeat(self.channel_count // len(is_visible), axis=0)
        return Block(block.data, is_visible if block.valid is None else is_visible & block.valid)

    def read_with_alpha(self, box: Box) -> tuple[Block, Array | None]:
        """Return the pixels in `box`, whose validity disregards alpha, and the result of `read_alpha`."""
        samples, alpha = self._read_samples(box)
        data = np.ascontiguousarray(samples, self.dtype)
        valid = None if self._nodata is None else data != self._nodata
        if self._band_nodata:
            valid = np.ones(data.shape, bool)
            for channel, value in self._band_nodata.items():
                valid[channel] = True if value is None else data[channel] != value
        fill = self.fill_detector.find_fill(data) if self.fill_detector else None
        if self._nodata_color:
            fill = match_all_channels(data, self._nodata_color)
        if fill is not None:
            valid = ~fill[None] if valid is None else valid & ~fill
        return create_finite_block(data, valid), alpha

    def read_alpha(self, box: Box) -> Array | None:
        """Return the stored alpha values in `box` with axes (C, Z, Y, X), or None if there are none."""
        return self._read_samples(box)[1]

    def _read_samples(self, box: Box) -> tuple[Array, Array | None]:
        *index, sample_slice = self._layout.get_index(self._frame_index, box)
        with wrap_read_errors(self.name):
            data, alpha = self._raster.read(tuple(index))
        data = data[..., sample_slice]
        if alpha is not None:
            if self._layout.axes[-1] != "C":
                alpha = np.broadcast_to(alpha, data.shape)
            alpha = self._layout.to_block_order(alpha, box)
        return self._layout.to_block_order(data, box), alpha


class Image:
    """An open image file. Use it as a context manager, or call `close`.

    Attributes:
        name: The path with its selector, as messages give it.
        selector: The text that selects this image of its file, if the name has one.
        paths: The file, followed by the sidecar files and members of its set on which it depends.
        members: If the name lists one file per band, their images. `paths` then has the files of all.
        driver: The file's format.
        metadata: Everything that the driver extracted from the header.
        frames: One source per time point. All have `channel_count`, `spatial_shape` (Z, Y, X) and `dtype`.
        position_count: The number of stage positions. `frames` lists all time points of the first position,
            then those of the second, and so on.
        axes: The axis names in file order, without the axes of length 1.
        stored_shape: The lengths of `axes`.
        channels_are_samples: Whether the channels are the samples of one page, not separate pages.
        validity_source: Whether an alpha channel or a mask marks invalid pixels. A nodata color is a mask.
        nodata: The value of invalid pixels, if there is one.
        spacing: The pixel size, if it is known for every spatial axis.
        spacing_warning: Why `spacing` is missing or inexact. It matters only if sizes are reported.
        georeference: The mapping to world coordinates, if there is one.
        provenance: How the file was computed, if it is a p-value map that brightcli wrote.
        map_resolution: The step between the p-values of a map: 1/65535 for PNG, and otherwise 0.
        channel_names: One name per channel, from GDAL's band descriptions, OME's channels or ImageJ's
            labels. None unless every channel has a name.
        bayer_pattern: If the image is an undemosaiced color mosaic, the colors of the pixels at
            (y, x) = (0, 0), (0, 1), (1, 0) and (1, 1) of `frames`, such as "RGGB". Otherwise None.
        warnings: Messages about the interpretation of the file.
    """

    def __init__(
        self,
        name: str,
        driver: Driver,
        raster: Raster,
        layout: AxisLayout,
        metadata: Metadata,
        close: Callable[[], None],
        members: Sequence[Image] = (),
    ) -> None:
        self.name = name
        path, self.selector = split_selector(name)
        self.members = members
        member_paths = tuple(path for member in members for path in member.paths)
        self.paths: tuple[Path, ...] = member_paths or (path, *metadata.sidecar_paths)
        self.driver = driver
        self.metadata = metadata
        self.close = close
        self.frames = [
            FrameSource(raster, layout, frame_index, metadata, self.name)
            for frame_index in range(layout.frame_count)
        ]
        self.position_count = layout.shape[layout.axes.index("R")] if "R" in layout.axes else 1
        self.channel_count = self.frames[0].channel_count
        self.spatial_shape = self.frames[0].spatial_shape
        self.dtype = self.frames[0].dtype
        named_axes = [axis for axis in get_file_axis_order(raster) if layout.axes[axis] != "-"]
        self.axes = "".join(layout.axes[axis] for axis in named_axes)
        self.stored_shape = tuple(layout.shape[axis] for axis in named_axes)
        self.channels_are_samples = layout.axes[-1] == "C" or self.axes.endswith("C")
        self.validity_source: ValiditySource = raster.validity_source or (
            "mask" if metadata.nodata_color or metadata.band_nodata else None
        )
        self.nodata = metadata.nodata
        self.spacing, spacing_warning = _resolve_spacing(metadata, self.spatial_shape[0])
        self.spacing_warning = spacing_warning and f"{self.name}: {spacing_warning}"
        self.georeference = metadata.georeference
        self.provenance = metadata.provenance
        self.map_resolution = metadata.map_resolution
        names = tuple(metadata.channel_names.get(channel, "") for channel in range(self.channel_count))
        self.channel_names = names if all(names) and len(names) == len(metadata.channel_names) else None
        self.bayer_pattern = metadata.bayer_pattern if self.channel_count == 1 else None
        self.warnings: tuple[str, ...] = (
            *(warning for member in members for warning in member.warnings),
            *(f"{self.name}: {warning}" for warning in metadata.warnings),
        )

    def split_positions[T](self, frames: Sequence[T]) -> list[Sequence[T]]:
        """Return the time series of each stage position. Positions with one time point form one series.

        `frames` has an item for each frame of this image, or one item that every series then has.
        """
        length = len(self.frames) // self.position_count
        if length == 1 or self.position_count == 1:
            return [frames]
        starts = range(0, len(self.frames), length)
        return [frames[start : start + length] if len(frames) > 1 else frames for start in starts]

    def prefetch(self) -> None:
        """Start decoding on a background thread, so that several inputs are decoded concurrently."""

        def read_first_pixel() -> None:
            with suppress(BrightcliError):  # the next read raises the same error
                self.frames[0].read(Box((0, 0, 0), (1, 1, 1)))

        if get_runtime().thread_count > 1 and self.driver.benefits_from_prefetch:
            threading.Thread(target=read_first_pixel, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _resolve_spacing(metadata: Metadata, plane_count: int) -> tuple[Spacing | None, str | None]:
    """Return the spacing and its warning. A 2-D image has no Z size, and a volume requires one."""
    spacing = metadata.spacing
    if spacing and plane_count == 1:
        spacing = spacing._replace(z=None)
    elif spacing and not spacing.z:
        return None, "the distance between slices is unknown, so sizes are in voxels; specify --pixel-size"
    return spacing, metadata.spacing_warning
