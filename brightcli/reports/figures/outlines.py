"""The overlay of region boundaries and labels on an image panel."""

from typing import TYPE_CHECKING

import numpy as np

from brightcli.blocks import Array, Mask, apply_mask
from brightcli.engine.labeling import Regions
from brightcli.reports.figures.colors import OUTLINE_COLOR
from brightcli.reports.figures.view import SliceView

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More outlines would obscure the image.
MAX_OUTLINED_REGION_COUNT = 1000
MAX_LABELED_REGION_COUNT = 20
# Fractions of the panel's longer side: the extent below which a region is circled, and the size of a label.
SMALL_REGION_FRACTION = 0.012
LABEL_SIZE_FRACTION = 0.05
_LINE_COLOR = tuple(value / 255 for value in OUTLINE_COLOR)


class RegionOutlines:
    """The largest `regions`, downsampled to `view` once for drawing on several panels."""

    def __init__(self, view: SliceView, regions: Regions) -> None:
        self._view = view
        self._pixel_counts = regions.pixel_counts
        # A cell takes the label of the largest region in it, so that small regions survive downsampling.
        labels = view.downsample(apply_mask(regions.labels, regions.labels), "min")[0]
        self._labels = np.where(labels <= MAX_OUTLINED_REGION_COUNT, labels, 0).astype(int)
        self._mask = self._labels > 0

    def draw_boundaries(self, axes: Axes) -> None:
        """Outline the regions along their cell edges."""
        x, y = self._convert_to_image_coordinates(_find_boundary_segments(self._mask)).T
        axes.plot(x, y, color=_LINE_COLOR, linewidth=1.1, solid_capstyle="projecting")

    def draw_labels(self, axes: Axes) -> None:
        """Label the largest regions and circle the small ones among them. Overlapping labels are omitted."""
        row_count, column_count = self._labels.shape
        panel_size = max(row_count, column_count)
        label_size = LABEL_SIZE_FRACTION * panel_size
        margin = min(label_size, column_count) / 2
        labels = np.unique(self._labels[self._mask])
        has_unlabeled = len(labels) > MAX_LABELED_REGION_COUNT
        max_unlabeled_size = self._pixel_counts[labels[MAX_LABELED_REGION_COUNT] - 1] if has_unlabeled else 0
        anchors: list[Array] = []
        for label in labels[:MAX_LABELED_REGION_COUNT]:
            cells = np.argwhere(self._labels == label)
            is_small = np.ptp(cells, axis=0).max() < SMALL_REGION_FRACTION * panel_size
            if is_small and self._pixel_counts[label - 1] == max_unlabeled_size:
                continue  # It ties with unlabeled regions, so highlighting it would be arbitrary.
            if is_small:
                center = self._convert_to_image_coordinates(cells.mean(axis=0) + 0.5)
                axes.plot(*center, "o", markersize=11, color=_LINE_COLOR, markerfacecolor="none")
            # A label is above its region. Near the top of the panel it is below the region, or else inside.
            top_row, bottom_row = cells[0, 0], cells[-1, 0]
            is_near_top = top_row < label_size
            is_below = is_near_top and bottom_row < row_count - label_size
            edge_cells = cells[cells[:, 0] == (bottom_row if is_below else top_row)]
            anchor = np.add(edge_cells[len(edge_cells) // 2], (is_below, 0.5))
            if any(abs(anchor - other_anchor).max() < label_size for other_anchor in anchors):
                continue
            anchors.append(anchor)
            clipped_anchor = np.clip(anchor, (0, margin), (np.inf, column_count - margin))
            offset_points = (-1 if is_near_top else 1) * (13 if is_small else 8)
            self._draw_label(axes, str(label), clipped_anchor, offset_points)

    def _draw_label(self, axes: Axes, text: str, anchor: Array, offset_points: int) -> None:
        axes.annotate(
            text,
            tuple(self._convert_to_image_coordinates(anchor)),
            (0, offset_points),
            textcoords="offset points",
            ha="center",
            va="center",
            color="white",
            fontsize=8,
            fontweight="bold",
            bbox={"boxstyle": "round,pad=0.18", "color": "black", "alpha": 0.7, "linewidth": 0},
            in_layout=False,
        )

    def _convert_to_image_coordinates(self, cells: Array) -> Array:
        """Convert [..., (row, column)] in the view to [..., (x, y)] in the image."""
        coordinates: Array = cells * self._view.factor + self._view.box.start[1:]
        return coordinates[..., ::-1]


def _find_boundary_segments(mask: Mask) -> Array:
    """Return the (row, column) endpoints [n, 2] of the straight boundary segments, separated by NaN rows.

    The segments follow cell edges exactly, whereas `skimage.measure.find_contours` cuts the corners.
    """
    segments = []
    for is_transposed in (False, True):
        padded = np.pad(mask.T if is_transposed else mask, 1)
        is_edge = padded[1:] != padded[:-1]
        is_endpoint = is_edge[:, 1:] != is_edge[:, :-1]
        endpoints = np.argwhere(is_endpoint).reshape(-1, 2, 2)
        segments.append(endpoints[..., ::-1] if is_transposed else endpoints)
    endpoints = np.concatenate(segments).astype(float)
    return np.pad(endpoints, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(-1, 2)
