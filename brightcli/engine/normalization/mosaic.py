"""Bayer mosaics. Each color is presented as a channel that is valid only at the pixels of that color."""

import numpy as np

from brightcli.blocks import Array, Block, Box, Source, map_blocks
from brightcli.errors import Parameter, ShapeMismatchError, require

COLORS = "RGB"
COLOR_NAMES = ("red", "green", "blue")


def split_colors(mosaic: Source, pattern: str | None) -> Source:
    """Return a lazy view of `mosaic` with the channels red, green and blue; `mosaic` if `pattern` is None.

    Args:
        mosaic: An image with one channel.
        pattern: The colors of the first 2 x 2 pixels in row-major order, such as "RGGB".

    Raises:
        ParameterError: `pattern` is not a Bayer pattern.
        ShapeMismatchError: `mosaic` has several channels.
    """
    if pattern is None:
        return mosaic
    require(
        sorted(pattern) == sorted("RGGB"),
        t"{Parameter('bayer_pattern')} must be a permutation of RGGB, got {pattern!r}",
    )
    if mosaic.channel_count != 1:
        raise ShapeMismatchError(
            f"has {mosaic.channel_count} channels, but a Bayer mosaic has 1", mosaic.name
        )
    return map_blocks(
        lambda box, block: split_block(box, block, pattern),
        mosaic,
        channel_count=len(COLORS),
        dtype=mosaic.dtype,
    )


def merge_colors(colors: Source, pattern: str | None) -> Source:
    """Return the inverse of `split_colors`."""
    if pattern is None:
        return colors
    return map_blocks(lambda box, block: merge_block(box, block, pattern), colors, dtype=colors.dtype)


def split_block(box: Box, block: Block, pattern: str) -> Block:
    """Return the three-channel block for the mosaic's `block` at `box`."""
    shape = (len(COLORS), *box.shape)
    is_color = _compute_color_indices(box, pattern) == np.arange(len(COLORS)).reshape(-1, 1, 1, 1)
    return Block(
        np.broadcast_to(block.data, shape), is_color if block.valid is None else is_color & block.valid
    )


def merge_block(box: Box, block: Block, pattern: str) -> Block:
    """Return the inverse of `split_block`."""
    data = np.take_along_axis(block.data, _compute_color_indices(box, pattern), axis=0)
    valid = None if block.valid is None else np.logical_or.reduce(block.valid, keepdims=True)
    return Block(data, None if valid is None or valid.all() else valid)


def _compute_color_indices(box: Box, pattern: str) -> Array:
    """Return the index in `COLORS` of each pixel of `box`, as [1, Z, Y, X]."""
    tile = np.array([COLORS.index(color) for color in pattern], np.uint8).reshape(2, 2)
    rows, columns = (np.arange(box.start[axis], box.stop[axis]) % 2 for axis in (1, 2))
    return np.broadcast_to(tile[rows][:, columns], (1, *box.shape))
