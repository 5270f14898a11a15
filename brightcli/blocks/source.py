"""`Source`, the random-access interface to an image, and `Block`, the pixels that it returns."""

import math
from abc import ABC, abstractmethod
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from brightcli.blocks.geometry import Box, ShapeZYX
from brightcli.errors import ShapeMismatchError

type Array = NDArray[Any]
type Mask = NDArray[np.bool_]


class Block(NamedTuple):
    """The pixels of a box, with their validity. Callers must not modify either array.

    Attributes:
        data: The values [C, Z, Y, X], in native byte order. An invalid value is arbitrary and may be NaN.
        valid: None if every value is valid. Otherwise [1, Z, Y, X], or [C, Z, Y, X] if validity differs
            between channels.
    """

    data: Array
    valid: Mask | None = None

    def crop(self, index: tuple[slice, ...]) -> Block:
        """Return a view of the values and the validity at `index`."""
        return Block(self.data[index], None if self.valid is None else self.valid[index])

    def select_channel(self, channel: int) -> Block:
        """Return a view of the channel with index `channel`, with the validity of that channel only."""
        channel_slice = slice(channel, channel + 1)
        if self.valid is None or len(self.valid) == 1:
            return Block(self.data[channel_slice], self.valid)
        return self.crop((channel_slice,))

    def fill_invalid(self, value: float) -> Array:
        """Return `data` with invalid values replaced by `value`. It is not copied if `valid` is None."""
        if self.valid is None:
            return self.data
        return np.where(self.valid, self.data, self.data.dtype.type(value))


def intersect_valid_masks(*blocks: Block) -> Mask | None:
    """Return a mask [1, Z, Y, X] of the pixels valid in every channel of all `blocks`; None if all are."""
    masks = [block.valid for block in blocks if block.valid is not None]
    pixel_masks = [mask if len(mask) == 1 else np.logical_and.reduce(mask, keepdims=True) for mask in masks]
    return reduce(np.logical_and, pixel_masks) if pixel_masks else None


def concatenate_crops(block: Block, indices: list[tuple[slice, ...]]) -> Block:
    """Return the crops of `block` at `indices`, concatenated along x."""
    if len(indices) == 1:
        return block.crop(indices[0])
    data, valid = block
    return Block(
        np.concatenate([data[index] for index in indices], axis=3),
        None if valid is None else np.concatenate([valid[index] for index in indices], axis=3),
    )


def create_finite_block(data: Array, valid: Mask | None = None) -> Block:
    """Return a block of `data` in which NaN, infinity and the pixels outside `valid` are invalid."""
    if data.dtype.kind == "f":
        finite = np.isfinite(data)
        valid = finite if valid is None else finite & valid
    return Block(data, None if valid is None or valid.all() else valid)


class Source(ABC):
    """An image of `shape` (C, Z, Y, X) from which any box can be read.

    Attributes:
        channel_count: C.
        spatial_shape: (Z, Y, X).
        dtype: The data type of the blocks.
        has_alpha: Whether the last channel is opacity, to which no change of brightness applies.
        name: The name of the image in messages.
        halo: The radius of the input neighborhood on which a pixel depends. Used to plan blocks.
        working_channel_count: The number of channels held in memory to compute a pixel. Used to plan blocks.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, name: str) -> None:
        self.channel_count, plane_count, row_count, column_count = shape
        self.spatial_shape: ShapeZYX = (plane_count, row_count, column_count)
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.name = name
        self.has_alpha = False
        self.halo: ShapeZYX = (0, 0, 0)
        self.working_channel_count = self.channel_count

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(C, Z, Y, X)."""
        return (self.channel_count, *self.spatial_shape)

    @property
    def pixel_count(self) -> int:
        """Z * Y * X."""
        return math.prod(self.spatial_shape)

    @abstractmethod
    def read(self, box: Box) -> Block:
        """Return the pixels in `box`, which must lie inside the image. Must be thread-safe."""


class ArraySource(Source):
    """An in-memory array [C, Z, Y, X], with `valid` as in `Block`.

    NaN and infinity are invalid. Booleans are read as uint8.
    """

    def __init__(self, data: Array, valid: Mask | None = None, name: str = "the image") -> None:
        super().__init__(data.shape, np.uint8 if data.dtype == bool else data.dtype.newbyteorder("="), name)
        self._block = Block(data, valid)

    def read(self, box: Box) -> Block:
        data, valid = self._block.crop(box.slices)
        return create_finite_block(data.astype(self.dtype, copy=False), valid)


def require_same_shape(first: Source, *others: Source | None) -> None:
    """Check that `others` have the spatial shape of `first`. Channel counts may differ; None is skipped.

    Raises:
        ShapeMismatchError: A spatial shape differs. The subject is the first such source in `others`.
    """
    for other in others:
        if other is not None and other.spatial_shape != first.spatial_shape:
            raise ShapeMismatchError(
                f"the shape is {_format_shape(other)}, but that of {first.name} is {_format_shape(first)}; "
                "resample one image onto the grid of the other",
                other.name,
            )


def _format_shape(source: Source) -> str:
    """Return "Z x Y x X", or "Y x X" for a 2-D image."""
    shape = source.spatial_shape
    return " x ".join(map(str, shape[1:] if shape[0] == 1 else shape))
