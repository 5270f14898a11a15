"""Converts between the caller's arrays and the engine's sources and blocks."""

from dataclasses import dataclass
from os import PathLike
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from brightcli.blocks import Array, ArraySource, Block, Source, remove_roundoff
from brightcli.errors import ParameterError, require

# A last axis of up to this length is far more often color than the width of a volume.
MAX_COLOR_CHANNEL_COUNT = 4


@dataclass(frozen=True)
class ArrayLayout:
    """The axes of the arrays in one call: two or three spatial axes, and optionally one for channels."""

    spatial_axis_count: int
    channel_axis: int | None

    @classmethod
    def from_arrays(cls, *images: ArrayLike, channel_axis: int | None) -> Self:
        """Return the layout of the image with the most axes. The others may lack the channel axis.

        Raises:
            ParameterError: An image is a path, or its shape does not suit `channel_axis`.
        """
        for image in images:
            if isinstance(image, str | PathLike):
                raise ParameterError(
                    f"expected an array, got the path {str(image)!r}; read the file first, or use the command"
                )
        shape = max((np.shape(image) for image in images), key=len)
        spatial_axis_count = len(shape) - (channel_axis is not None)
        require(
            channel_axis is not None or len(shape) < 3 or shape[-1] > MAX_COLOR_CHANNEL_COUNT,
            f"an array of shape {shape} appears to be a color image: pass channel_axis=-1",
        )
        require(
            spatial_axis_count in (2, 3),
            f"expected an image (y, x) or a volume (z, y, x), got shape {shape} with {channel_axis=}",
        )
        require(
            channel_axis is None or -len(shape) <= channel_axis < len(shape),
            f"{channel_axis=} is out of range for shape {shape}",
        )
        return cls(spatial_axis_count, channel_axis)

    def to_source(self, image: ArrayLike, name: str) -> Source:
        """Return `image` as a source called `name`. NaN, infinite and masked values are invalid."""
        data = np.asarray(image)
        require(data.dtype.kind in "buif", f"{name} must contain real numbers, got dtype {data.dtype}")
        max_axis_count = self.spatial_axis_count + (self.channel_axis is not None)
        require(
            data.size > 0 and self.spatial_axis_count <= data.ndim <= max_axis_count,
            f"{name} has shape {data.shape}; expected {self.spatial_axis_count} nonempty spatial axes",
        )
        if data.dtype.kind == "f" and data.dtype.itemsize == 2:
            data = data.astype(np.float32)
        valid = None
        if np.ma.is_masked(image):
            invalid = np.ma.getmaskarray(np.asanyarray(image))
            valid = self._to_czyx(~invalid)
        return ArraySource(self._to_czyx(data), valid, name)

    def to_optional_source(self, image: ArrayLike | None, name: str) -> Source | None:
        """Return `to_source(image, name)`, or None if `image` is None."""
        return None if image is None else self.to_source(image, name)

    def to_mask_source(self, mask: ArrayLike | None, name: str) -> Source | None:
        """Return `to_optional_source(mask, name)`, with the round-off errors of a float mask set to 0."""
        return None if mask is None else remove_roundoff(self.to_source(mask, name))

    def to_array(self, data: Array, *, keep_channels: bool = False) -> Array:
        """Return `data[C, Z, Y, X]` in the caller's layout: only channel 0 unless `keep_channels`."""
        data = data[:, 0] if self.spatial_axis_count == 2 else data
        if not keep_channels or self.channel_axis is None:
            return np.asarray(data[0])
        return np.ascontiguousarray(np.moveaxis(data, 0, self.channel_axis))

    def to_image(self, block: Block, *, masked: bool) -> Array:
        """Return `block` in the caller's layout, with NaN in invalid pixels.

        The result is a masked array if `masked`, or if it has an integer type and invalid pixels.
        """
        is_integer = block.data.dtype.kind != "f"
        data = self.to_array(block.fill_invalid(0 if is_integer else np.nan), keep_channels=True)
        if not masked and not (is_integer and block.valid is not None):
            return data
        valid = np.broadcast_to(True if block.valid is None else block.valid, block.data.shape)
        return np.ma.MaskedArray(data, ~self.to_array(valid, keep_channels=True))

    def _to_czyx(self, data: Array) -> Array:
        has_channels = self.channel_axis is not None and data.ndim > self.spatial_axis_count
        data = np.moveaxis(data, self.channel_axis or 0, 0) if has_channels else data[None]
        return data[:, None] if self.spatial_axis_count == 2 else data
