"""The evaluation of an expensive mask on only those windows in which a cheap screen finds a candidate."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from brightcli.blocks import (
    Array,
    Block,
    Box,
    Grid,
    Mask,
    ShapeZYX,
    get_runtime,
    intersect_valid_masks,
    map_in_order,
)
from brightcli.blocks.geometry import compute_chunk_shape, to_shape_zyx
from brightcli.blocks.source import concatenate_crops
from brightcli.engine.change.histogram import PValueHistogram
from brightcli.engine.change.inputs import Pair
from brightcli.engine.change.model import Comparison, PairModel
from brightcli.engine.change.segmentation import Segmenter
from brightcli.engine.change.sparse_map import PIXEL_DTYPE, SparseMap
from brightcli.engine.change.statistics import compute_channel_mean
from brightcli.structures import internal_dataclass

# Given the residuals of a block and its mask, returns p-values [1, Z, Y, X] that are 1 where not stored.
type Scorer = Callable[[Comparison, Mask], Array]

# The size of a tile that is read at once, and of a single-channel part of it that is evaluated at once.
TILE_VALUE_COUNT, WINDOW_PIXEL_COUNT = 1 << 21, 3 << 16


class Window(NamedTuple):
    """The pixels `core` that are evaluated, and the `box` that holds their context."""

    core: Box
    box: Box


@internal_dataclass
class WindowPlanner:
    """Covers the candidates of a tile with windows.

    Attributes:
        radii: Pixels within this distance of a candidate are evaluated.
        halo: The context that they need.
        max_size: The most pixels that are evaluated at once, unless the halo alone has more.
    """

    radii: ShapeZYX
    halo: ShapeZYX
    max_size: int

    def find_cores(self, candidates: Mask, box: Box, limits: Box) -> Iterator[Box]:
        """Yield disjoint boxes within `limits`, by cutting the `candidates` of `box` at their gaps."""
        rows = candidates.any(axis=2)
        projections = rows.any(axis=1), rows.any(axis=0), candidates.any(axis=(0, 1))
        positions = [np.flatnonzero(each) + start for each, start in zip(projections, box.start, strict=True)]
        if not len(positions[0]):
            return
        extent = Box(
            to_shape_zyx(int(x[0]) for x in positions), to_shape_zyx(int(x[-1]) + 1 for x in positions)
        )
        core = extent.expand_by_halo(self.radii, limits.stop).intersect(limits)
        for axis, indices in enumerate(positions):
            gaps = np.flatnonzero(indices[1:] - indices[:-1] > 2 * self.radii[axis] + self.halo[axis] + 1)
            if cuts := ((indices[gaps] + indices[gaps + 1]) // 2).tolist():
                break
        else:
            spans = list(zip(core.shape, self.halo, strict=True))
            ratios = [(side - 1) / (radius + 1) for side, radius in spans]
            axis = ratios.index(max(ratios))
            if math.prod(side + 2 * radius for side, radius in spans) <= self.max_size or ratios[axis] < 3:
                yield core
                return
            cuts = [core.start[axis] + core.shape[axis] // 2]
        for start, stop in zip([core.start[axis], *cuts], [*cuts, core.stop[axis]], strict=True):
            part = core.replace_span(axis, start, stop)
            source = part.expand_by_halo(self.radii, box.stop).intersect(box)
            yield from self.find_cores(candidates[source.get_relative_slices(box)[1:]], source, part)

    def group_windows(self, cores: list[Box], bounds: Box) -> list[list[Window]]:
        """Return groups of windows within `bounds` whose boxes can be concatenated along x."""
        windows = [Window(x, x.expand_by_halo(self.halo, bounds.stop).intersect(bounds)) for x in cores]
        single_windows: list[list[Window]] = []
        groups: list[list[Window]] = []
        size = 0
        for core, box in sorted(windows, key=lambda window: (-window.box.shape[0], -window.box.shape[1])):
            if box.shape[2] < core.shape[2] + 2 * self.halo[2]:  # A border of the image must not be a seam.
                single_windows.append([Window(core, box)])
                continue
            first = groups[-1][0].box if groups else box
            if not 0 < size <= self.max_size - box.size or not 1 <= first.shape[1] / box.shape[1] <= 1.5:
                groups.append([])
                first, size = box, 0
            for axis in (0, 1):
                start = min(box.start[axis], bounds.stop[axis] - first.shape[axis])
                box = box.replace_span(axis, start, start + first.shape[axis])
            groups[-1].append(Window(core, box))
            size += box.size
        return single_windows + groups


def segment_tiles(
    pair: Pair, segmenter: Segmenter, score: Scorer, histogram: PValueHistogram
) -> tuple[SparseMap, int]:
    """Return the p-values that `score` gives the mask, and the valid pixel count. Fill `histogram` too."""
    sources = pair.before, pair.after
    spatial_shape, halo = sources[0].spatial_shape, segmenter.halo
    channel_count = max(source.channel_count for source in sources)
    planner = WindowPlanner(
        segmenter.model.geometry.get_radii(segmenter.parameters.screen_radius),
        halo,
        round(WINDOW_PIXEL_COUNT / math.sqrt(channel_count)),
    )

    def segment_tile(tile: Box) -> tuple[Box, Array, int]:
        bounds = tile.expand_by_halo(halo, spatial_shape)
        blocks = [source.read(bounds) for source in sources]
        valid = intersect_valid_masks(*(block.crop(tile.get_relative_slices(bounds)) for block in blocks))
        pixels = _segment_tile(_Tile(tile, bounds, blocks, segmenter.model), planner, segmenter, score)
        return tile, pixels, tile.size if valid is None else int(np.count_nonzero(valid))

    # Files store rows contiguously, so tiles are wide.
    tile_halo = halo[0], halo[1], max(8 // channel_count, 2) * halo[2]
    grid = Grid(spatial_shape, compute_chunk_shape(spatial_shape, channel_count, tile_halo, TILE_VALUE_COUNT))
    flagged, valid_count, processed_count = SparseMap(spatial_shape, sources[0].name), 0, 0
    for tile, pixels, count in map_in_order(segment_tile, grid, memory_intensive=True):
        flagged.add_pixels(tile, pixels)
        histogram.add_values(pixels["p"])
        valid_count += count
        processed_count += tile.size
        if report_progress := get_runtime().progress:
            report_progress("segmenting", processed_count, sources[0].pixel_count)
    return flagged, valid_count


class _Tile(NamedTuple):
    """The `blocks` of BEFORE and AFTER within `bounds`, which is `core` with its halo."""

    core: Box
    bounds: Box
    blocks: list[Block]
    model: PairModel

    def compare(self, boxes: list[Box]) -> Comparison:
        indices = [box.get_relative_slices(self.bounds) for box in boxes]
        return self.model.compare(boxes, [concatenate_crops(block, indices) for block in self.blocks])


def _segment_tile(tile: _Tile, planner: WindowPlanner, segmenter: Segmenter, score: Scorer) -> Array:
    """Return the flagged and the rim pixels of `tile`, in `PIXEL_DTYPE` and in raster order."""
    halo = tile.model.prediction_halo
    screened = tile.core.expand_by_halo(planner.radii, tile.bounds.stop).intersect(tile.bounds)
    candidates = np.empty(screened.shape, bool)
    for chunk in screened.split(compute_chunk_shape(screened.shape, len(tile.blocks[0].data), halo)):
        box = chunk.expand_by_halo(halo, tile.bounds.stop).intersect(tile.bounds)
        found = segmenter.find_candidates(tile.compare([box]))
        candidates[chunk.get_relative_slices(screened)[1:]] = found[chunk.get_relative_slices(box)[1:]]

    cores = list(planner.find_cores(candidates, screened, tile.core))
    if not cores:
        return np.empty(0, PIXEL_DTYPE)
    p_values, changes = np.ones(tile.core.shape, np.float32), np.empty(tile.core.shape, np.float32)
    for windows in planner.group_windows(cores, tile.bounds):
        comparison = tile.compare([window.box for window in windows])
        mosaics = (
            score(comparison, segmenter.find_mask(comparison))[0],
            compute_channel_mean(comparison.difference),
        )
        column = 0
        for core, box in windows:
            source, destination = core.get_relative_slices(box)[1:], core.get_relative_slices(tile.core)[1:]
            p_values[destination], changes[destination] = (
                mosaic[..., column : column + box.shape[2]][source] for mosaic in mosaics
            )
            column += box.shape[2]
    indices = np.flatnonzero(p_values < 1)
    pixels = np.empty(len(indices), PIXEL_DTYPE)
    pixels["index"], pixels["p"], pixels["change"] = indices, p_values.take(indices), changes.take(indices)
    return pixels
