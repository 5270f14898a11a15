"""The partition of pixels into intensity bins, in each of which the noise is estimated separately."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array


class BinAssignment(NamedTuple):
    """The bin index of each pixel, among `bin_count` bins."""

    indices: Array
    bin_count: int

    def sum_by_bin(self, values: Array | None = None) -> Array:
        """Return the sum of the per-pixel `values` in each bin; by default the pixel count."""
        return np.bincount(self.indices, values, self.bin_count)


class QuantileBinning:
    """Bins whose edges are the `quantiles` (ascending, below 1) of the 1-D array `intensities`."""

    def __init__(self, intensities: Array, quantiles: Sequence[float]) -> None:
        ranks = np.array(quantiles) * len(intensities)
        self._edges = np.sort(intensities)[ranks.astype(int)]

    def assign_bins(self, intensities: Array) -> BinAssignment:
        """Return the bin of each of `intensities`. A value on an edge belongs to the lower bin."""
        indices = np.zeros(len(intensities), np.uint8)
        for edge in self._edges:
            indices += intensities > edge
        return BinAssignment(indices.astype(np.intp), len(self._edges) + 1)
