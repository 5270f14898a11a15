"""Fill pixels, which have no data and equal a fill value in every channel."""

from collections.abc import Callable
from functools import cached_property
from itertools import product

import numpy as np

from brightcli.blocks import Array, Box, Mask, ShapeZYX
from brightcli.formats.raster import cast_nodata
from brightcli.structures import internal_dataclass

_CONVENTIONAL_FILL_VALUE = -9999


@internal_dataclass
class ZeroFillSettings:
    """The tuning constants that distinguish fill from a measured zero.

    Attributes:
        patch_count: The number of sampled patches along each axis of the central plane.
        patch_length: The side length of a patch in pixels.
        max_class_count: An image with at most this many nonzero values is a class map, in which 0 is a class.
        low_quantile: The quantile of the nonzero magnitudes that shows how close measurements come to 0.
        max_median_fraction: Measurements reach 0 if that quantile is at most this fraction of their median,
        max_level: or if they are integers and it is at most this level.
    """

    patch_count: int = 5
    patch_length: int = 32
    max_class_count: int = 16
    low_quantile: float = 0.05
    max_median_fraction: float = 0.25
    max_level: int = 4


_SETTINGS = ZeroFillSettings()


def match_all_channels(data: Array, values: tuple[float, ...]) -> Mask | None:
    """Return where each channel of `data` (C, Z, Y, X) equals its item of `values`, or None if nowhere."""
    matches: Mask | None = None
    for channel, value in zip(data, values, strict=True):
        if (scalar := cast_nodata(value, data.dtype)) is None:
            return None
        matches = channel == scalar if matches is None else matches & (channel == scalar)
        if not matches.any():
            return None
    return matches


class UntaggedFillDetector:
    """Finds the fill of one frame of a georeferenced raster that declares no invalid pixels.

    Fill is -9999 or the minimum of a signed type of at least 16 bits. It is also 0, unless 0 is a plausible
    measurement: in a class map, or in a single band whose values reach 0, such as rainfall or night lights.

    Args:
        read_data: Returns the stored values (C, Z, Y, X) of a box.
        spatial_shape: The shape of the frame.

    Attributes:
        found_values: The fill values that `find_fill` has matched so far.
    """

    def __init__(self, read_data: Callable[[Box], Array], spatial_shape: ShapeZYX) -> None:
        self._read_data = read_data
        self._spatial_shape = spatial_shape
        self.found_values: set[float] = set()

    def find_fill(self, data: Array) -> Mask | None:
        """Return the fill pixels (Z, Y, X) of the block `data`, or None if it has none."""
        values = [0.0]
        if data.dtype.kind != "u" and data.itemsize > 1:
            minimum = np.finfo(data.dtype).min if data.dtype.kind == "f" else np.iinfo(data.dtype).min
            values += [_CONVENTIONAL_FILL_VALUE, float(minimum)]
        fill: Mask | None = None
        for value in values:
            matches = match_all_channels(data, (value,) * len(data))
            if matches is not None and (value or self._is_zero_fill):
                self.found_values.add(value)
                fill = matches if fill is None else fill | matches
        return fill

    @cached_property
    def _is_zero_fill(self) -> bool:
        samples = self._read_patches()
        magnitudes: Array = np.abs(samples, dtype=np.float64).max(axis=0)
        magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
        if len(set(magnitudes.tolist())) <= _SETTINGS.max_class_count:
            return False
        if len(samples) > 1:
            return True
        magnitudes.sort()
        low, median = (
            magnitudes[int(fraction * len(magnitudes))] for fraction in (_SETTINGS.low_quantile, 0.5)
        )
        max_level = 0 if samples.dtype.kind == "f" else _SETTINGS.max_level
        return bool(low > max(_SETTINGS.max_median_fraction * median, max_level))

    def _read_patches(self) -> Array:
        """Return the values of evenly spaced patches, with shape (C, N)."""
        plane_count, height, width = self._spatial_shape
        plane, count, length = plane_count // 2, _SETTINGS.patch_count, _SETTINGS.patch_length
        patches = []
        for row, column in product(range(1, 2 * count, 2), repeat=2):
            top = max(0, height * row // (2 * count) - length // 2)
            left = max(0, width * column // (2 * count) - length // 2)
            stop = (plane + 1, min(top + length, height), min(left + length, width))
            patch = self._read_data(Box((plane, top, left), stop))
            patches.append(patch.reshape(len(patch), -1))
        return np.concatenate(patches, axis=1)
