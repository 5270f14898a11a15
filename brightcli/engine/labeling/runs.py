"""Run-length encoding of a mask along x, and the connectivity of runs.

There are far fewer runs than pixels, and the same functions label one block and merge two. They require
only NumPy: importing scipy.ndimage or skimage.measure takes longer than a command on a small image.

A run is a record of a structured array: `z`, `y`, `start` and `stop` (along x, exclusive) in image
coordinates, then `component`, the index of its connected component within its block, then any measurements.
Arrays of runs are in raster order.
"""

from collections.abc import Sequence

import numpy as np

from brightcli.blocks import Array, Box, Mask, ShapeZYX
from brightcli.blocks.geometry import to_shape_zyx

RUN_FIELDS = [(name, "i4") for name in ("z", "y", "start", "stop", "component")]


def find_runs(mask: Mask, origin: ShapeZYX, dtype: np.dtype[np.void]) -> Array:
    """Return the runs of `mask[Z, Y, X]`, whose first pixel has the image coordinates `origin`.

    `dtype` must include `RUN_FIELDS`. Only the coordinate fields are initialized.
    """
    plane_count, row_count, column_count = mask.shape
    # A padding column terminates each row, so the block can be scanned as one 1-D array.
    row_stride = column_count + 1
    padded = np.zeros(plane_count * row_count * row_stride + 1, bool)
    padded[1:].reshape(plane_count, row_count, row_stride)[..., :-1] = mask
    transitions = np.flatnonzero(padded[1:] != padded[:-1])
    starts, stops = transitions[::2], transitions[1::2]
    rows = starts // row_stride
    planes = rows // row_count
    runs = np.empty(len(starts), dtype)
    runs["z"] = planes + origin[0]
    runs["y"] = rows - planes * row_count + origin[1]
    row_offsets = rows * row_stride - origin[2]
    runs["start"], runs["stop"] = starts - row_offsets, stops - row_offsets
    return runs


def compute_run_lengths(runs: Array) -> Array:
    """Return the pixel count of each run."""
    lengths: Array = runs["stop"] - runs["start"]
    return lengths


def compute_bounding_box(runs: Array) -> Box:
    """Return the smallest box that contains `runs`, which must not be empty."""
    z, y = runs["z"], runs["y"]
    start = z.min(), y.min(), runs["start"].min()
    stop = z.max() + 1, y.max() + 1, runs["stop"].max()
    return Box(to_shape_zyx(start), to_shape_zyx(stop))


def compute_linear_indices(runs: Array, spatial_shape: ShapeZYX) -> Array:
    """Return the int64 raster index of each run's first pixel, in an image padded by one row and column.

    The padding keeps runs at opposite borders of the image from appearing adjacent.
    """
    _, row_count, column_count = spatial_shape
    planes = runs["z"].astype(np.int64)
    rows = planes * (row_count + 1) + runs["y"]
    indices: Array = rows * (column_count + 1) + runs["start"]
    return indices


def select_runs_in_box(runs: Array, box: Box) -> Array:
    """Return the runs that have at least one pixel in `box`, without clipping them."""
    (z_start, y_start, x_start), (z_stop, y_stop, x_stop) = box
    z, y = runs["z"], runs["y"]
    is_selected = (y >= y_start) & (y < y_stop)
    is_selected &= (z >= z_start) & (z < z_stop)
    is_selected &= (runs["stop"] > x_start) & (runs["start"] < x_stop)
    return runs.compress(is_selected)


def find_adjacent_runs(
    runs: Array, other_runs: Array, spatial_shape: ShapeZYX, row_offsets: Sequence[tuple[int, int]]
) -> tuple[Array, Array]:
    """Return indices (i, j) such that `runs[i]` and `other_runs[j]` are adjacent, diagonals included.

    Only the rows at the (z, y) displacements `row_offsets` from `runs[i]` are searched.
    """
    _, row_count, column_count = spatial_shape
    index_offsets = np.array([(z * (row_count + 1) + y) * (column_count + 1) for z, y in row_offsets])
    starts = compute_linear_indices(runs, spatial_shape) + index_offsets[:, None]
    stops = starts + compute_run_lengths(runs)
    other_starts = compute_linear_indices(other_runs, spatial_shape)
    other_stops = other_starts + compute_run_lengths(other_runs)
    # The matches of one query are a contiguous range of `other_runs`.
    first_matches = np.searchsorted(other_stops, starts.ravel())
    match_counts = np.searchsorted(other_starts, stops.ravel(), "right") - first_matches
    queries = np.flatnonzero(match_counts)
    first_matches, match_counts = first_matches[queries], match_counts[queries]
    range_offsets = first_matches + match_counts - match_counts.cumsum()
    indices = (queries % len(runs)).repeat(match_counts)
    other_indices = np.arange(len(indices)) + range_offsets.repeat(match_counts)
    return indices, other_indices


def find_roots(node_count: int, sources: Array, targets: Array) -> Array:
    """Return the lowest node connected to each node by the undirected edges (`sources[i]`, `targets[i]`).

    Uses hooking and pointer jumping (Shiloach and Vishkin, 1982), so the iteration count grows with the
    logarithm of the component size.
    """
    parents = np.arange(node_count)
    while len(sources):
        np.minimum.at(parents, np.maximum(sources, targets), np.minimum(sources, targets))
        while ((grandparents := parents[parents]) != parents).any():
            parents = grandparents
        sources, targets = parents[sources], parents[targets]
        is_unmerged = sources != targets
        sources, targets = sources[is_unmerged], targets[is_unmerged]
    return parents


def label_components(runs: Array, box: Box, spatial_shape: ShapeZYX) -> int:
    """Set `component`, from 0, in the nonempty `runs` of the block `box`, and return the component count."""
    preceding_rows = [(0, -1), (-1, -1), (-1, 0), (-1, 1)] if box.shape[0] > 1 else [(0, -1)]
    roots = find_roots(len(runs), *find_adjacent_runs(runs, runs, spatial_shape, preceding_rows))
    root_counts = np.cumsum(roots == np.arange(len(runs)))
    runs["component"] = root_counts[roots] - 1
    return int(root_counts[-1])


def rasterize_runs(runs: Array, values: Array, box: Box) -> Array:
    """Return the pixels [Z, Y, X] of `box`: `values[i]` in `runs[i]`, and 0 elsewhere.

    Every run must intersect `box`, and is clipped to it.
    """
    (z_start, y_start, x_start), (_, _, x_stop) = box
    _, row_count, column_count = box.shape
    planes = (runs["z"] - z_start).astype(np.int64)
    rows = planes * row_count + (runs["y"] - y_start)
    row_offsets = rows * column_count - x_start
    # Segments alternate between background and a run.
    transitions = np.empty(2 * len(runs) + 2, np.int64)
    transitions[0], transitions[-1] = 0, box.size
    transitions[1:-1:2] = row_offsets + np.maximum(runs["start"], x_start)
    transitions[2:-1:2] = row_offsets + np.minimum(runs["stop"], x_stop)
    segment_values = np.zeros(2 * len(runs) + 1, values.dtype)
    segment_values[1::2] = values
    return segment_values.repeat(np.diff(transitions)).reshape(box.shape)
