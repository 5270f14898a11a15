"""An in-memory sample of evenly distributed patches, for iterative fits."""

import math
from collections.abc import Sequence

import numpy as np

from brightcli.blocks.executor import BlockCollector, Consumer, map_in_order, scan_blocks
from brightcli.blocks.geometry import Box, ShapeZYX, count_tiles, to_shape_zyx
from brightcli.blocks.source import Array, Block, Source, intersect_valid_masks

# Patches are wider than tall, because files store rows contiguously.
PATCH_SHAPE_2D: ShapeZYX = (1, 32, 128)
PATCH_SHAPE_3D: ShapeZYX = (8, 16, 32)
# The increments of Roberts' low-discrepancy sequence. Unlike a regular stride, it does not alias with
# periodic image content.
_SEQUENCE_INCREMENTS = 1 / 1.2207440846057596 ** np.array([3.0, 2.0, 1.0])
INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

# An open mesh of patch indices, and the valid pixel count of each of those patches.
type _PatchCounts = tuple[tuple[Array, ...], Array]


def sample_patches(*sources: Source, budget: int) -> list[Block]:
    """Return the blocks of `sample_mosaic` with the default patch shape."""
    patch_shape = PATCH_SHAPE_3D if sources[0].spatial_shape[0] > 1 else PATCH_SHAPE_2D
    return sample_mosaic(sources, budget, patch_shape)[0]


def sample_mosaic(
    sources: Sequence[Source], budget: int, max_patch_shape: ShapeZYX
) -> tuple[list[Block], list[Box]]:
    """Return a deterministic sample of the same pixels from each source.

    If most of the sampled pixels are invalid, one scan locates the patches that contain valid pixels,
    and the sample is drawn from those.

    Args:
        sources: Images of the same spatial shape.
        budget: The approximate pixel count of the sample. An image with no more pixels is read in full.
        max_patch_shape: The shape of a patch, unless the image is smaller.

    Returns:
        One block per source, and the box of each patch. Patches are concatenated along y, which preserves
        adjacency within a patch.
    """
    spatial_shape = sources[0].spatial_shape
    if sources[0].pixel_count <= budget:
        box = Box.from_shape(spatial_shape)
        return [source.read(box) for source in sources], [box]
    patch_shape = to_shape_zyx(map(min, max_patch_shape, spatial_shape, strict=True))
    grid_shape = count_tiles(spatial_shape, patch_shape)
    patch_count = max(1, budget // math.prod(patch_shape))
    blocks, boxes = _read_patches(sources, _select_patches(grid_shape, patch_count), patch_shape)
    valid = intersect_valid_masks(*blocks)
    if valid is None or 2 * np.count_nonzero(valid) >= budget:
        return blocks, boxes
    counter = _ValidPixelCounter(grid_shape, patch_shape)
    scan_blocks(sources, counter, label="finding valid pixels")
    nonempty = np.flatnonzero(counter.counts)
    if not nonempty.size:
        return blocks, boxes
    valid_fraction = counter.counts.sum() / (nonempty.size * math.prod(patch_shape))
    patch_count = round(patch_count / max(valid_fraction, 0.5))
    if spatial_shape[0] > 1:
        nonempty = select_symmetrically(
            nonempty, np.array(np.unravel_index(nonempty, grid_shape)), patch_count
        )
    elif nonempty.size > patch_count:
        positions = generate_stratified_positions(patch_count) * nonempty.size / patch_count
        nonempty = np.unique(nonempty[positions.astype(int)])
    return _read_patches(sources, np.transpose(np.unravel_index(nonempty, grid_shape)), patch_shape)


def generate_stratified_positions(count: int) -> Array:
    """Return one position in each interval [i, i + 1) for i < `count`, with low-discrepancy jitter."""
    strata = np.arange(count)
    jitter = strata * INVERSE_GOLDEN_RATIO % 1
    return np.asarray(strata + jitter)


def _select_patches(grid_shape: ShapeZYX, patch_count: int) -> Array:
    """Return at most `patch_count` distinct, evenly distributed patch indices [N, 3], in row-major order."""
    steps = np.arange(patch_count)[:, None] * _SEQUENCE_INCREMENTS
    points = (0.5 + steps) % 1
    indices = (points * grid_shape).astype(int)
    return np.array(sorted(set(map(tuple, indices.tolist()))))


def select_symmetrically(candidates: Array, indices: Array, count: int) -> Array:
    """Return about `count` of the `candidates` at `indices` [3, N], the same for any order of the axes."""
    if len(candidates) <= count:
        return candidates
    squares: Array = indices * indices
    keys: Array = indices.sum(axis=0) * INVERSE_GOLDEN_RATIO + squares.sum(axis=0) * math.sqrt(2)
    keys -= np.floor(keys)
    return np.asarray(candidates[keys <= np.partition(keys, count - 1)[count - 1]])


def _read_patches(
    sources: Sequence[Source], patch_indices: Array, patch_shape: ShapeZYX
) -> tuple[list[Block], list[Box]]:
    plane_count, row_count, column_count = patch_shape
    mosaic = Box.from_shape((plane_count, row_count * len(patch_indices), column_count))
    collectors = [BlockCollector(source.channel_count, mosaic, source.dtype) for source in sources]
    # The last patch along an axis is shifted so that it lies inside the image.
    starts = np.minimum(patch_indices * patch_shape, np.subtract(sources[0].spatial_shape, patch_shape))
    boxes = [Box(to_shape_zyx(start), to_shape_zyx(start + patch_shape)) for start in starts]
    patches = map_in_order(lambda box: [source.read(box) for source in sources], boxes)
    for destination, blocks in zip(mosaic.split(patch_shape), patches, strict=True):
        for collector, block in zip(collectors, blocks, strict=True):
            collector.merge_result(collector.process_block(destination, block))
    return [collector.block for collector in collectors], boxes


class _ValidPixelCounter(Consumer[_PatchCounts]):
    """Counts, in each patch, the pixels that are valid in all sources."""

    def __init__(self, grid_shape: ShapeZYX, patch_shape: ShapeZYX) -> None:
        self.counts = np.zeros(grid_shape, np.int32)
        self._patch_shape = patch_shape

    def process_block(self, box: Box, block: Block, /, *others: Block) -> _PatchCounts:
        valid = intersect_valid_masks(block, *others)
        counts: Array = np.ones(box.shape, bool) if valid is None else valid[0]
        patch_indices = []
        for axis in (2, 1, 0):
            patch_of_pixel = np.arange(box.start[axis], box.stop[axis]) // self._patch_shape[axis]
            patch_starts = np.flatnonzero(np.diff(patch_of_pixel, prepend=-1))
            counts = np.add.reduceat(counts, patch_starts, axis, dtype=np.int32)
            patch_indices.append(patch_of_pixel[patch_starts])
        return np.ix_(*reversed(patch_indices)), counts

    def merge_result(self, result: _PatchCounts, /) -> None:
        patch_indices, counts = result
        self.counts[patch_indices] += counts
