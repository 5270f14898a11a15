"""Labeled regions: their properties as arrays, and their mask and label image as lazy sources."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from brightcli.blocks import Array, Block, Box, Source
from brightcli.engine.labeling.runs import compute_run_lengths, rasterize_runs, select_runs_in_box
from brightcli.engine.labeling.store import RunStore
from brightcli.structures import internal_dataclass


@internal_dataclass
class RegionProperties:
    """The properties of n regions, one row each. Coordinates are (z, y, x) pixel indices.

    Attributes:
        pixel_count: [n].
        centroid: [n, 3], the unweighted mean of the pixel coordinates.
        start: [n, 3], the inclusive lower corner of the bounding box.
        stop: [n, 3], the exclusive upper corner of the bounding box.
        min_p: [n], the minimum p-value.
        mean_change: [n], the mean signed change; None if `find_regions` had no `change` reader.
    """

    pixel_count: Array
    centroid: Array
    start: Array
    stop: Array
    min_p: Array
    mean_change: Array | None


class Regions:
    """The result of `find_regions`. Labels start at 1 and descend by size; ties are in raster order.

    Attributes:
        count: The number of regions.
        pixel_counts: [count], the size of each region; label k is at index k - 1.
        flagged_pixels: The sum of `pixel_counts`.
        mask: A uint8 image that is 255 in the regions and 0 elsewhere.
        labels: The label image, 0 outside the regions; uint16 unless `count` requires more bits.
    """

    def __init__(self, store: RunStore, component_labels: Array, pixel_counts: Array, name: str) -> None:
        self._store = store
        self._component_labels = component_labels
        self.pixel_counts = pixel_counts
        self.count = len(pixel_counts)
        self.flagged_pixels = int(pixel_counts.sum())
        self.mask: Source = _RasterizedSource(store, (component_labels > 0) * np.uint8(255), name)
        self.labels: Source = _RasterizedSource(store, component_labels, name)

    def measure(self, indices: slice) -> RegionProperties:
        """Compute the properties of consecutive regions, such as `slice(100)` for the 100 largest.

        The step of `indices` is ignored. Measuring in chunks bounds the memory for millions of regions.
        """
        start_index, stop_index, _ = indices.indices(self.count)
        pixel_counts = self.pixel_counts[start_index:stop_index]
        count = len(pixel_counts)
        centroid = np.zeros((3, count))
        start = np.full((3, count), np.iinfo(np.int32).max, np.int32)
        stop = np.zeros_like(start)
        min_p = np.full(count, np.inf, np.float32)
        for runs, rows in self._iter_runs(start_index, stop_index):
            half_lengths = compute_run_lengths(runs) / 2
            z, y = runs["z"], runs["y"]
            intervals = (z, z + 1), (y, y + 1), (runs["start"], runs["stop"])
            for axis, (lower, upper) in enumerate(intervals):
                coordinate_sums = (lower + upper - 1) * half_lengths
                np.add.at(centroid[axis], rows, coordinate_sums)
                np.minimum.at(start[axis], rows, lower)
                np.maximum.at(stop[axis], rows, upper)
            np.minimum.at(min_p, rows, runs["min_p"])
        centroid /= pixel_counts
        change_sums = self.change_sums
        mean_change = None if change_sums is None else change_sums[start_index:stop_index] / pixel_counts
        return RegionProperties(pixel_counts, centroid.T, start.T, stop.T, min_p, mean_change)

    def sum_weights(self, indices: slice, compute_weights: Callable[[Array], Array]) -> Array:
        """Return the sum of a smooth function over the pixels of each of consecutive regions.

        `compute_weights` takes (z, y, x) indices [N, 3]. Each row of a region is summed by Simpson's rule.
        """
        start_index, stop_index, _ = indices.indices(self.count)
        sums = np.zeros(max(stop_index - start_index, 0))
        for runs, rows in self._iter_runs(start_index, stop_index):
            lengths = compute_run_lengths(runs)
            for fraction, coefficient in ((0.0, 1 / 6), (0.5, 4 / 6), (1.0, 1 / 6)):
                x = runs["start"] + fraction * (lengths - 1)
                weights = compute_weights(np.column_stack([runs["z"], runs["y"], x]))
                np.add.at(sums, rows, coefficient * lengths * weights)
        return sums

    @property
    def brighter_pixels(self) -> int | None:
        """The total size of the regions with a positive mean change; None without a `change` reader.

        Regions count as units, because the sign of a single pixel on a region's boundary is mostly noise.
        """
        return None if self.change_sums is None else int(self.pixel_counts[self.change_sums > 0].sum())

    @property
    def darker_pixels(self) -> int | None:
        """The total size of the regions with a negative mean change; None without a `change` reader."""
        return None if self.change_sums is None else int(self.pixel_counts[self.change_sums < 0].sum())

    @cached_property
    def change_sums(self) -> Array | None:
        """[count], the signed change summed over each region; None without a `change` reader."""
        if "change" not in (self._store.dtype.names or ()):
            return None
        sums = np.zeros(self.count)
        for runs, rows in self._iter_runs(0, self.count):
            np.add.at(sums, rows, runs["change"])
        return sums

    def _iter_runs(self, start_index: int, stop_index: int) -> Iterator[tuple[Array, Array]]:
        """Yield each block's runs of the regions in this range, and their region indices - `start_index`."""
        for entry in self._store:
            labels = self._component_labels[entry.components].astype(np.intp)
            is_selected = (labels > start_index) & (labels <= stop_index)
            if is_selected.any():
                runs = self._store.load_runs(entry)
                runs = runs.compress(is_selected[runs["component"]])
                yield runs, labels[runs["component"]] - (start_index + 1)


class _RasterizedSource(Source):
    """A single-channel image that is `component_values[i]` in component i, and 0 elsewhere."""

    def __init__(self, store: RunStore, component_values: Array, name: str) -> None:
        super().__init__((1, *store.spatial_shape), component_values.dtype, name)
        self._store = store
        self._component_values = component_values

    def read(self, box: Box) -> Block:
        data = np.zeros((1, *box.shape), self.dtype)
        for entry in self._store.find_overlapping_entries(box):
            values = self._component_values[entry.components]
            if not values.any():
                continue
            intersection = box.intersect(entry.box)
            runs = self._store.load_runs(entry)
            if intersection != entry.box:
                runs = select_runs_in_box(runs, intersection)
            run_values = values[runs["component"]]
            data[intersection.get_relative_slices(box)] = rasterize_runs(runs, run_values, intersection)
        return Block(data)
