"""Lazy views: sources that are computed from other sources when they are read."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from brightcli.blocks.executor import BlockCollector
from brightcli.blocks.geometry import Box, ShapeZYX, compute_chunk_shape, to_shape_zyx
from brightcli.blocks.source import Block, Source

type Kernel = Callable[..., Block]


def map_blocks(
    kernel: Kernel,
    *sources: Source,
    halo: ShapeZYX = (0, 0, 0),
    channel_count: int = 1,
    dtype: DTypeLike = np.float32,
) -> Source:
    """Return a lazy source whose blocks are `kernel(box, *blocks)`. It has the name of the first source.

    Args:
        kernel: A thread-safe function of a box and one block per source, which returns a block of the same
            spatial shape. It treats the boundary of its block as the boundary of the image.
        sources: The inputs, all of one spatial shape.
        halo: The radius of the neighborhood that `kernel` reads. Its box is expanded by this, within the
            image, and its result is cropped.
        channel_count: The channel count of the blocks that `kernel` returns.
        dtype: Their data type.
    """
    return _MappedSource(kernel, sources, halo, channel_count, dtype)


def crop_source(source: Source, box: Box, name: str | None = None) -> Source:
    """Return a lazy view of the pixels of `source` in `box`, with its origin at `box.start`.

    Args:
        source: The image.
        box: A region inside the image.
        name: The name of the view in messages; by default that of `source`.
    """
    return _CroppedSource(source, box, source.name if name is None else name)


def apply_mask(source: Source, mask: Source | None) -> Source:
    """Return a lazy view of `source` in which the pixels outside `mask` are invalid.

    Args:
        source: The image.
        mask: An image of the same spatial shape. A pixel is inside if it is valid and nonzero in any
            channel. With None, `source` itself is returned.
    """
    if mask is None:
        return source

    def apply_to_block(_: Box, block: Block, mask_block: Block) -> Block:
        inside = np.logical_or.reduce(mask_block.fill_invalid(0) != 0, keepdims=True)
        return Block(block.data, inside if block.valid is None else inside & block.valid)

    return map_blocks(apply_to_block, source, mask, channel_count=source.channel_count, dtype=source.dtype)


def select_channel(source: Source, channel: int) -> Source:
    """Return a lazy view of the channel with index `channel`, with the validity of that channel only."""
    if source.channel_count == 1:
        return source
    return map_blocks(lambda _, block: block.select_channel(channel), source, dtype=source.dtype)


class _CroppedSource(Source):
    def __init__(self, source: Source, box: Box, name: str) -> None:
        super().__init__((source.channel_count, *box.shape), source.dtype, name)
        self.halo, self.working_channel_count = source.halo, source.working_channel_count
        self._source = source
        self._origin = box.start

    def read(self, box: Box) -> Block:
        start, stop = (to_shape_zyx(np.add(corner, self._origin)) for corner in box)
        return self._source.read(Box(start, stop))


class _MappedSource(Source):
    """A node in a graph of kernels. `read` reads each leaf once, then evaluates the graph in chunks."""

    def __init__(
        self,
        kernel: Kernel,
        sources: tuple[Source, ...],
        halo: ShapeZYX,
        channel_count: int,
        dtype: DTypeLike,
    ) -> None:
        super().__init__((channel_count, *sources[0].spatial_shape), dtype, sources[0].name)
        self._kernel = kernel
        self._sources = sources
        self._kernel_halo = halo
        self.halo = to_shape_zyx(
            halo[axis] + max(source.halo[axis] for source in sources) for axis in range(3)
        )
        self.working_channel_count = max(source.working_channel_count for source in sources)
        # For each leaf of the graph, the largest total halo along any path to it.
        self._leaf_halos: dict[Source, ShapeZYX] = {}
        for source in sources:
            leaf_halos = source._leaf_halos if isinstance(source, _MappedSource) else {source: (0, 0, 0)}
            for leaf, leaf_halo in leaf_halos.items():
                path_halo = np.add(leaf_halo, halo)
                self._leaf_halos[leaf] = to_shape_zyx(np.maximum(path_halo, self._leaf_halos.get(leaf, 0)))

    def read(self, box: Box) -> Block:
        leaf_blocks = {}
        for leaf, halo in self._leaf_halos.items():
            leaf_box = box.expand_by_halo(halo, self.spatial_shape)
            leaf_blocks[leaf] = leaf_box, leaf.read(leaf_box)
        chunk_shape = compute_chunk_shape(box.shape, self.working_channel_count, self.halo)
        if chunk_shape == box.shape:
            return self._evaluate(box, leaf_blocks)
        collector = BlockCollector(self.channel_count, box, self.dtype)
        for chunk in box.split(chunk_shape):
            collector.merge_result(collector.process_block(chunk, self._evaluate(chunk, leaf_blocks)))
        return collector.block

    def _evaluate(self, box: Box, leaf_blocks: dict[Source, tuple[Box, Block]]) -> Block:
        expanded_box = box.expand_by_halo(self._kernel_halo, self.spatial_shape)
        blocks = []
        for source in self._sources:
            if isinstance(source, _MappedSource):
                blocks.append(source._evaluate(expanded_box, leaf_blocks))
            else:
                leaf_box, leaf_block = leaf_blocks[source]
                blocks.append(leaf_block.crop(expanded_box.get_relative_slices(leaf_box)))
        return self._kernel(expanded_box, *blocks).crop(box.get_relative_slices(expanded_box))
