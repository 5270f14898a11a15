"""Scattergrams (2-D histograms) of sampled pixels, or of all pixels."""

from typing import TYPE_CHECKING, override

import numpy as np

from brightcli.blocks import (
    Array,
    Block,
    Box,
    Consumer,
    Source,
    intersect_valid_masks,
    sample_patches,
    scan_blocks,
)
from brightcli.reports.figures.colors import compute_value_range

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BIN_COUNT = 160


def sample_values(*sources: Source, sample_size: int = 1 << 18) -> list[Array]:
    """Return [C, n] for each source: the same sample of pixels, without those invalid in any source."""
    return _select_valid_values(*sample_patches(*sources, budget=sample_size))


def _select_valid_values(*blocks: Block) -> list[Array]:
    valid = intersect_valid_masks(*blocks)
    return [
        block.data.reshape(len(block.data), -1) if valid is None else block.data[:, valid[0]]
        for block in blocks
    ]


def compute_bin_edges(values: Array, bin_count: int = BIN_COUNT) -> Array:
    """Return the edges of about `bin_count` equal bins that cover `values` except for extreme outliers.

    Integer values get an integer bin width, and so possibly fewer bins, to avoid aliasing stripes.
    """
    low, high = compute_value_range(values, 0.0002)
    return _create_bin_edges(low, high, bin_count, is_integer=np.array_equal(values, values.round()))


def _create_bin_edges(low: float, high: float, bin_count: int, *, is_integer: bool) -> Array:
    width = (high - low) / bin_count
    if is_integer:
        low, width = np.floor(low) - 0.5, np.ceil(width)
    indices = np.arange(-1, (high - low) // width + 3)
    edges: Array = low + width * indices
    return edges


def plot_scattergram(axes: Axes, x: Array, y: Array) -> None:
    """Plot the 2-D histogram of the 1-D arrays `x` and `y` with log counts, and fix the axis limits."""
    x_edges, y_edges = compute_bin_edges(x), compute_bin_edges(y)
    counts = np.histogram2d(y, x, (y_edges, x_edges))[0]
    show_counts(axes, counts, x_edges, y_edges)


def show_counts(axes: Axes, counts: Array, x_edges: Array, y_edges: Array) -> None:
    """Display the 2-D histogram `counts[y, x]` on a logarithmic color scale, and fix the axis limits."""
    log_counts = np.log(np.where(counts > 0, counts, np.nan))
    max_log_count = max(np.log1p(counts.max()), 1)
    axes.imshow(
        log_counts,
        "Blues",
        vmin=-0.4 * max_log_count,
        vmax=max_log_count,
        origin="lower",
        extent=(x_edges[0], x_edges[-1], y_edges[0], y_edges[-1]),
        aspect="auto",
        interpolation="nearest",
    )
    axes.autoscale(False)
    axes.locator_params(nbins=6)


class Scattergram(Consumer[list[Array]]):
    """The histograms [y, x] of all valid pixels, and of those with p <= `level`, in a scan of (x, y, p)."""

    def __init__(self, x_edges: Array, y_edges: Array, level: float) -> None:
        self.x_edges, self.y_edges, self._level = x_edges, y_edges, level
        self.counts = np.zeros((len(y_edges) - 1, len(x_edges) - 1))
        self.significant_counts = self.counts.copy()

    @override
    def process_block(self, box: Box, block: Block, /, *others: Block) -> list[Array]:
        (x,), (y,), (p,) = _select_valid_values(block, *others)
        # The bins are equal and cover all values, so arithmetic replaces the search of `np.histogram2d`.
        rows, columns = (
            ((values - edges[0]) / (edges[1] - edges[0])).astype(np.int32).clip(0, len(edges) - 2)
            for values, edges in ((y, self.y_edges), (x, self.x_edges))
        )
        cells = rows * self.counts.shape[1] + columns
        return [
            np.bincount(each, minlength=self.counts.size).reshape(self.counts.shape)
            for each in (cells, cells[p <= self._level])
        ]

    @override
    def merge_result(self, result: list[Array], /) -> None:
        self.counts += result[0]
        self.significant_counts += result[1]


def compute_full_scattergram(x: Source, y: Source, p_values: Source, level: float) -> Scattergram:
    """Return the scattergram of every valid pixel of three single-channel sources, over their full range.

    A sample or a trimmed range would omit rare values, which are often the change itself.
    """
    sources, ranges = (x, y, p_values), [_ValueRange(0), _ValueRange(1)]
    scan_blocks(sources, *ranges, label="drawing")
    scattergram = Scattergram(ranges[0].create_bin_edges(), ranges[1].create_bin_edges(), level)
    scan_blocks(sources, scattergram, label="drawing")
    return scattergram


class _ValueRange(Consumer[tuple[list[float], bool]]):
    """The extremes of the source at `source_index`, over the pixels that are valid in all sources."""

    def __init__(self, source_index: int) -> None:
        self._source_index = source_index
        self._extremes: list[float] = []
        self._is_integer = True

    @override
    def process_block(self, box: Box, block: Block, /, *others: Block) -> tuple[list[float], bool]:
        values = _select_valid_values(block, *others)[self._source_index]
        extremes = [float(values.min()), float(values.max())] if values.size else []
        return extremes, values.dtype.kind != "f" or np.array_equal(values, values.round())

    @override
    def merge_result(self, result: tuple[list[float], bool], /) -> None:
        extremes = sorted(self._extremes + result[0])
        self._extremes = extremes[:1] + extremes[-1:]
        self._is_integer &= result[1]

    def create_bin_edges(self) -> Array:
        low, high = compute_value_range(np.array(self._extremes), 0)
        return _create_bin_edges(low, high, BIN_COUNT, is_integer=self._is_integer)
