"""The choice of a significance level for a map."""

import numpy as np

from brightcli.blocks import Array, Block, Box, Consumer, Source, scan_blocks
from brightcli.engine.change.histogram import BIN_MAXIMA, PValueHistogram, select_valid_values

# Automatic thresholding flags a pixel in at most this fraction of the maps in which nothing changed.
SPLIT_ERROR_RATE = 0.025


def find_fdr_level(source: Source, histogram: PValueHistogram, rate: float) -> float:
    """Return the exact Benjamini-Hochberg level: the largest `rate` * K / N that K pixels reach, or 0."""
    level_per_pixel = rate / histogram.valid_pixels
    cumulative_counts = np.cumsum(histogram.counts)
    levels = level_per_pixel * cumulative_counts * (histogram.counts > 0)
    bin_minima = np.concatenate([[0], BIN_MAXIMA[:-1]])
    first_bin = int(np.flatnonzero(levels >= BIN_MAXIMA).max(initial=-1)) + 1
    last_bin = int(np.flatnonzero(levels > bin_minima).max(initial=-1))
    count = int(cumulative_counts[first_bin - 1]) if first_bin else 0
    if last_bin >= first_bin:  # The level may lie inside these bins, so their values are needed.
        counter = _ValueCounter(float(bin_minima[first_bin]), float(BIN_MAXIMA[last_bin]))
        scan_blocks(source, counter, label="finding the level")
        ranks = count + np.cumsum(counter.counts)
        count = int(ranks[counter.values <= level_per_pixel * ranks].max(initial=count))
    return level_per_pixel * count


def find_empirical_fdr_level(histogram: PValueHistogram, null_cdf: Array, rate: float) -> float:
    """Return the largest level whose false discovery rate is at most `rate` under `null_cdf`, or 0.

    `null_cdf` is the fraction of unchanged pixels at or below each of `BIN_MAXIMA`.
    """
    false_counts = null_cdf * histogram.valid_pixels
    is_acceptable = false_counts <= rate * np.cumsum(histogram.counts)
    return float(BIN_MAXIMA[is_acceptable & (histogram.counts > 0)].max(initial=0))


def find_split_level(histogram: PValueHistogram, null_cdf: Array) -> float:
    """Return the level that misclassifies the fewest pixels; 0 if no pixel is significant."""
    if not find_empirical_fdr_level(histogram, null_cdf, SPLIT_ERROR_RATE):
        return 0.0
    # Each flagged pixel counts +1 if it changed and -1 if it did not.
    gains = np.cumsum(histogram.counts) - 2 * null_cdf * histogram.valid_pixels
    return float(BIN_MAXIMA[gains.argmax()])


class _ValueCounter(Consumer[tuple[Array, Array]]):
    """The distinct `values` in (low, high], in ascending order, and their `counts`."""

    def __init__(self, low: float, high: float) -> None:
        self._low, self._high = np.float32(low), np.float32(high)
        self.values: Array = np.empty(0, np.float32)
        self.counts: Array = np.empty(0)

    def process_block(self, box: Box, block: Block, /, *others: Block) -> tuple[Array, Array]:
        values = select_valid_values(block)
        return np.unique(values[(values > self._low) & (values <= self._high)], return_counts=True)

    def merge_result(self, result: tuple[Array, Array], /) -> None:
        self.values, indices = np.unique(np.concatenate([self.values, result[0]]), return_inverse=True)
        self.counts = np.bincount(indices, np.concatenate([self.counts, result[1]]))
