"""Extends rendered images of different sizes, such as screenshots of a page that grew, to one size."""

import numpy as np

from brightcli.blocks import Block, Box, Mask, ShapeZYX, Source, map_blocks
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.engine.registration.noise import is_noise_free
from brightcli.formats import Image


def is_rendered_pair(before: Image, after: Image) -> bool:
    """Return whether both images are 8-bit, 2-D, without a georeference, and free of noise."""
    return not (before.georeference or after.georeference) and is_noise_free(
        before.frames[0], after.frames[0]
    )


def extend_pair(before: Source, after: Source, spatial_shape: ShapeZYX) -> tuple[Source, Source]:
    """Return views of two uint8 images, extended at the right and bottom to `spatial_shape`.

    A pixel that only one image has is 0 or 255 in the other, whichever differs more, so that it is a change
    whatever its color. A pixel that neither has is invalid.
    """
    return _extend_with_contrast(before, after, spatial_shape), _extend_with_contrast(
        after, before, spatial_shape
    )


def extend_mask(mask: Source, spatial_shape: ShapeZYX) -> Source:
    """Return a view of `mask`, extended at the right and bottom with pixels that are inside."""
    return _PaddedSource(mask, spatial_shape, fill_value=1)


def _extend_with_contrast(source: Source, other: Source, spatial_shape: ShapeZYX) -> Source:
    if source.spatial_shape == spatial_shape:
        return source

    def fill_block(box: Box, block: Block, other_block: Block) -> Block:
        same_channels = len(block.data) == len(other_block.data)
        other_data = other_block.data if same_channels else other_block.data[:1]
        contrast = np.where(other_data < 128, np.uint8(255), np.uint8(0))
        is_present = _compute_coverage(box, source.spatial_shape)
        valid = is_present | _compute_coverage(box, other.spatial_shape)
        data = np.where(is_present, block.data, contrast)
        return Block(data, valid if block.valid is None else valid & block.valid)

    padded = [_PaddedSource(image, spatial_shape, fill_value=0) for image in (source, other)]
    return map_blocks(fill_block, *padded, channel_count=source.channel_count, dtype=source.dtype)


def _compute_coverage(box: Box, spatial_shape: ShapeZYX) -> Mask:
    """Return a mask [1, Z, Y, X] of the pixels of `box` that lie inside an image of `spatial_shape`."""
    coverage = np.zeros((1, *box.shape), bool)
    coverage[_clip_box(box, spatial_shape).get_relative_slices(box)] = True
    return coverage


def _clip_box(box: Box, spatial_shape: ShapeZYX) -> Box:
    stop = np.clip(spatial_shape, box.start, box.stop)
    return Box(box.start, to_shape_zyx(stop))


class _PaddedSource(Source):
    def __init__(self, source: Source, spatial_shape: ShapeZYX, fill_value: int) -> None:
        super().__init__((source.channel_count, *spatial_shape), source.dtype, source.name)
        self._source = source
        self._fill_value = fill_value

    def read(self, box: Box) -> Block:
        data = np.full((self.channel_count, *box.shape), self._fill_value, self.dtype)
        inner_box = _clip_box(box, self._source.spatial_shape)
        if not inner_box.size:
            return Block(data)
        block, index = self._source.read(inner_box), inner_box.get_relative_slices(box)
        data[index] = block.data
        if block.valid is None:
            return Block(data)
        valid = np.ones((len(block.valid), *box.shape), bool)
        valid[index] = block.valid
        return Block(data, valid)
