"""Selection and downsampling of the slice that a panel displays."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from brightcli.blocks import Array, Block, Box, ShapeZYX, Source, map_blocks
from brightcli.blocks.downsampling import Reduction, downsample_source
from brightcli.reports.figures.colors import ContrastStretch, convert_p_values_to_rgb, select_display_channels

# The maximum side of a panel's image, in cells.
PANEL_SIZE = 720
# The significance level at which the figures of a p-value map highlight pixels.
DISPLAY_SIGNIFICANCE_LEVEL = 0.001


@dataclass(frozen=True)
class SliceView:
    """A downsampled rectangle of one z slice.

    Attributes:
        box: The rectangle, in image coordinates, with a z extent of 1.
        factor: The side of the square of pixels that is reduced to one *cell*.
    """

    box: Box
    factor: int

    @classmethod
    def from_box(cls, box: Box, max_size: int = PANEL_SIZE) -> Self:
        """Return the view of `box` with the smallest factor that gives at most `max_size` cells per side."""
        return cls(box, -(-max(box.shape) // max_size))

    @classmethod
    def from_slice(cls, spatial_shape: ShapeZYX, z: int, max_size: int = PANEL_SIZE) -> Self:
        """Return the view of the full slice `z`, with at most `max_size` cells per side."""
        return cls.from_box(Box((z, 0, 0), (z + 1, *spatial_shape[1:])), max_size)

    @property
    def expected_min_p(self) -> float:
        """The approximate minimum p-value of a cell under the null hypothesis."""
        _, row_count, column_count = self.box.shape
        return 1 / (min(self.factor, row_count) * min(self.factor, column_count))

    def downsample(self, source: Source, reduction: Reduction) -> Array:
        """Return the cells [C, Y, X] of `source` in float64; NaN where a cell has no valid pixel."""
        return downsample_source(source, (1, self.factor, self.factor), reduction, self.box)[:, 0]

    def render_image(self, source: Source, stretch: ContrastStretch) -> Array:
        """Return the mean of each cell as uint8 RGB [Y, X, 3]."""
        return stretch.convert_to_rgb(self.downsample(select_display_channels(source), "mean"))

    def render_p_values(self, p_values: Source) -> Array:
        """Return the minimum of each cell as uint8 RGB [Y, X, 3], so a single changed pixel stays visible."""
        min_p = np.fmin.reduce(self.downsample(p_values, "min"))
        return convert_p_values_to_rgb(min_p, self.expected_min_p)


def find_peak_slices(mask: Source, max_count: int) -> list[int]:
    """Return the sorted z indices of up to `max_count` of the highest local maxima of the area of `mask`.

    Only local maxima qualify, so that one large region does not supply every slice. An empty mask gives
    the central slice.
    """
    plane_count, row_count, column_count = mask.spatial_shape
    if plane_count == 1:
        return [0]
    slice_means = downsample_source(mask, (1, row_count, column_count))
    profile = np.nan_to_num(slice_means).sum(axis=0).ravel()
    # A plateau of equal values is one candidate, at its center.
    plateau_starts = np.flatnonzero(np.diff(profile, prepend=-1))
    plateau_stops = np.append(plateau_starts[1:], plane_count)
    plateau_centers = (plateau_starts + plateau_stops) // 2
    heights = profile[plateau_starts]
    padded_heights = np.pad(heights, 1)
    is_peak = (heights > padded_heights[:-2]) & (heights > padded_heights[2:])
    peaks = plateau_centers[is_peak]
    order = np.argsort(-profile[peaks], kind="stable")
    return sorted(peaks[order[:max_count]].tolist()) or [plane_count // 2]


def find_most_significant_slice(p_values: Source) -> int:
    """Return the z index with the most pixels at p <= `DISPLAY_SIGNIFICANCE_LEVEL` in any channel."""

    def threshold_block(_: Box, block: Block) -> Block:
        is_significant = block.fill_invalid(1) <= DISPLAY_SIGNIFICANCE_LEVEL
        return Block(np.logical_or.reduce(is_significant, keepdims=True).view(np.uint8))

    return find_peak_slices(map_blocks(threshold_block, p_values, dtype=np.uint8), 1)[0]
