"""Labels each block, merges the components that cross block boundaries, and ranks them by size.

A *component* is a connected set of flagged pixels within one block. A *region* is connected within the
full image, and so is the union of one or more components.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from brightcli.blocks import (
    Array,
    Block,
    Box,
    Consumer,
    Grid,
    Mask,
    Source,
    map_blocks,
    map_in_order,
    scan_blocks,
)
from brightcli.engine.labeling.footprint import BallFootprint
from brightcli.engine.labeling.regions import Regions
from brightcli.engine.labeling.runs import (
    RUN_FIELDS,
    compute_bounding_box,
    compute_linear_indices,
    compute_run_lengths,
    find_adjacent_runs,
    find_roots,
    find_runs,
    label_components,
    select_runs_in_box,
)
from brightcli.engine.labeling.store import MAX_IN_MEMORY_BYTES, BlockIndexEntry, RunStore

# Given a box and its flagged pixels [Z, Y, X], returns their signed changes, 1-D and in raster order.
type ChangeReader = Callable[[Box, Mask], Array]


def find_regions(
    p_values: Source,
    level: float,
    *,
    change: ChangeReader | None = None,
    min_size: int = 1,
    min_width: float = 0,
    max_in_memory_bytes: int = MAX_IN_MEMORY_BYTES,
) -> Regions:
    """Label the connected regions of valid pixels with p <= `level`.

    Connectivity is full: 8 neighbors in 2-D and 26 in 3-D. The size and width filters keep or drop a region
    as a unit, and never erode it. The result does not depend on the block grid or the thread count.

    Args:
        p_values: A single-channel map. It is read here, and never again by the result.
        level: The significance level, inclusive.
        change: Supplies the values for each region's `mean_change`. It may be called from any thread.
        min_size: The minimum pixel count of a region.
        min_width: The diameter, in pixels, of a disk (in a volume, a ball) that must fit inside a region.
        max_in_memory_bytes: The size of the run-length encoding above which it moves to a temporary file.
    """
    encoder = _RunEncoder(float(level), change, max_in_memory_bytes)
    sources = [p_values]
    if min_width > 1:
        footprint = BallFootprint(min_width, p_values.spatial_shape)

        def erode_block(_: Box, block: Block) -> Block:
            return Block(footprint.erode(encoder.threshold_block(block))[None])

        sources.append(map_blocks(erode_block, p_values, halo=footprint.radius, dtype=bool))
    scan_blocks(sources, encoder, label="finding regions")
    component_labels, pixel_counts = _rank_regions(encoder.store, min_size)
    return Regions(encoder.store, component_labels, pixel_counts, p_values.name)


class _EncodedBlock(NamedTuple):
    box: Box
    runs: Array
    component_count: int


class _RunEncoder(Consumer[_EncodedBlock | None]):
    """Run-length encodes the flagged pixels of each block into `store`.

    Each run also records `min_p`, the sum of its `change`, and `has_min_width`: whether it intersects the
    eroded mask, which is the optional second source of the scan.
    """

    def __init__(self, level: float, read_change: ChangeReader | None, max_in_memory_bytes: int) -> None:
        self._level = level
        self._read_change = read_change
        self._max_in_memory_bytes = max_in_memory_bytes
        change_fields = [("change", "f8")] if read_change else []
        fields = [*RUN_FIELDS, ("min_p", "f4"), *change_fields, ("has_min_width", "?")]
        self._dtype = np.dtype(fields, align=True)

    def start(self, grid: Grid) -> None:
        self.store = RunStore(grid, self._dtype, self._max_in_memory_bytes)

    def threshold_block(self, block: Block) -> Mask:
        """Return the mask [Z, Y, X] of the valid pixels with p <= the significance level."""
        flagged: Mask = block.data[0] <= self._level
        if block.valid is not None:
            flagged &= block.valid[0]
        return flagged

    def process_block(self, box: Box, block: Block, /, *eroded: Block) -> _EncodedBlock | None:
        flagged = self.threshold_block(block)
        if not flagged.any():
            return None
        runs = find_runs(flagged, box.start, self._dtype)
        lengths = compute_run_lengths(runs)
        offsets = lengths.cumsum() - lengths
        runs["min_p"] = np.minimum.reduceat(block.data[0][flagged], offsets)
        if eroded:
            in_eroded_mask = eroded[0].data[0][flagged]
            runs["has_min_width"] = np.logical_or.reduceat(in_eroded_mask, offsets)
        else:
            runs["has_min_width"] = True
        if self._read_change:
            bounding_box = compute_bounding_box(runs)
            changes = self._read_change(bounding_box, flagged[bounding_box.get_relative_slices(box)[1:]])
            runs["change"] = np.add.reduceat(changes, offsets, dtype=np.float64)
        return _EncodedBlock(box, runs, label_components(runs, box, self.store.spatial_shape))

    def merge_result(self, result: _EncodedBlock | None, /) -> None:
        if result:
            self.store.add_block(*result)


def _measure_components(store: RunStore) -> tuple[Array, Array, Mask, Array]:
    """Return each component's pixel count, first linear index and `has_min_width`, and all boundary links."""
    # A large noisy map has millions of components, so these arrays use small dtypes and are updated in place.
    index_dtype = np.int32 if math.prod(size + 1 for size in store.spatial_shape) < 2**31 else np.int64
    pixel_counts = np.zeros(store.component_count, index_dtype)
    first_indices = np.full(store.component_count, np.iinfo(index_dtype).max, index_dtype)
    has_min_width = np.zeros(store.component_count, bool)

    def measure_block(entry: BlockIndexEntry) -> Array:
        runs = store.load_runs(entry)
        components = runs["component"]
        pixel_counts[entry.components] = np.bincount(components, compute_run_lengths(runs))
        linear_indices: Array = compute_linear_indices(runs, store.spatial_shape).astype(index_dtype)
        np.minimum.at(first_indices[entry.components], components, linear_indices)
        wide_components = components[runs["has_min_width"]]
        has_min_width[entry.components][wide_components] = True
        return _find_boundary_links(store, entry, runs)

    links = np.concatenate([np.empty((2, 0), np.int64), *map_in_order(measure_block, store)], axis=1)
    return pixel_counts, first_indices, has_min_width, links


def _rank_regions(store: RunStore, min_size: int) -> tuple[Array, Array]:
    """Return each component's region label (0 if dropped), and the regions' pixel counts, descending."""
    pixel_counts, first_indices, has_min_width, links = _measure_components(store)

    # Accumulate each region's measurements in its root component, and disqualify the other components.
    linked, endpoints = np.unique(links, return_inverse=True)
    roots = linked[find_roots(len(linked), *endpoints.reshape(links.shape))]
    is_child = linked != roots
    children, roots = linked[is_child], roots[is_child]
    np.add.at(pixel_counts, roots, pixel_counts[children])
    np.minimum.at(first_indices, roots, first_indices[children])
    has_min_width[roots[has_min_width[children]]] = True
    has_min_width[children] = False

    is_kept = has_min_width & (pixel_counts >= min_size)
    pixel_counts *= is_kept
    negated_counts = np.negative(pixel_counts, out=pixel_counts)
    order = np.lexsort((first_indices, negated_counts))[: np.count_nonzero(is_kept)]
    del first_indices, pixel_counts
    negated_counts = negated_counts[order]
    label_dtype = np.min_scalar_type(max(len(order), 2**16 - 1))
    labels = np.zeros(store.component_count, label_dtype)
    labels[order] = np.arange(1, len(order) + 1, dtype=label_dtype)
    labels[children] = labels[roots]
    return labels, np.negative(negated_counts, dtype=np.int64)


def _find_boundary_links(store: RunStore, entry: BlockIndexEntry, runs: Array) -> Array:
    """Return [2, n] global indices of adjacent components: one of this block, one of an earlier block."""
    spatial_shape = store.spatial_shape
    expanded_box = entry.box.expand_by_halo((1, 1, 1), spatial_shape)
    z_offsets = (-1, 0, 1) if spatial_shape[0] > 1 else (0,)
    row_offsets = list(product(z_offsets, (-1, 0, 1)))
    links = [np.empty((2, 0), np.int64)]
    for neighbor in store.find_overlapping_entries(expanded_box):
        if neighbor.file_offset >= entry.file_offset:
            continue
        boundary_runs = select_runs_in_box(runs, neighbor.box.expand_by_halo((1, 1, 1), spatial_shape))
        if not len(boundary_runs):
            continue
        neighbor_runs = select_runs_in_box(store.load_runs(neighbor), expanded_box)
        indices, neighbor_indices = find_adjacent_runs(
            boundary_runs, neighbor_runs, spatial_shape, row_offsets
        )
        components = boundary_runs["component"][indices].astype(np.int64)
        neighbor_components = neighbor_runs["component"][neighbor_indices]
        # Two large components are adjacent through many runs: pack each pair into one key to deduplicate.
        keys = np.sort(components << 32 | neighbor_components)
        keys = keys[np.diff(keys, prepend=-1) > 0]
        components = (keys >> 32) + entry.components.start
        neighbor_components = keys % 2**32 + neighbor.components.start
        links.append(np.stack([components, neighbor_components]))
    return np.concatenate(links, axis=1)
