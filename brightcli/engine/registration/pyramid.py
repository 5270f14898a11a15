"""A lazy multiresolution pyramid of the gray images of a pair."""

import math
from functools import cached_property

import numpy as np

from brightcli.blocks import (
    Array,
    ArraySource,
    Block,
    Box,
    ShapeZYX,
    Source,
    apply_mask,
    collect_blocks,
    intersect_valid_masks,
    map_blocks,
)
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.engine.registration.parameters import RegistrationParameters
from brightcli.spatial.resampling import create_binned_source
from brightcli.structures import internal_dataclass


class GrayImage:
    """One channel in floating point, with NaN at invalid pixels. Its arrays are [Y, X] or [Z, Y, X].

    Attributes:
        source: The image as a source.
        sides: Its lengths along (x, y) or (x, y, z).
        values: All of it, or None if it is read on demand.
    """

    def __init__(self, source: Source, dimension_count: int, *, is_loaded: bool) -> None:
        self.source = source
        self.sides = np.array(source.spatial_shape[::-1][:dimension_count])
        self.values: Array | None = None
        if is_loaded:
            data = collect_blocks(source).fill_invalid(np.nan)
            self.source, self.values = ArraySource(data), data.reshape(self.sides[::-1])

    def read_region(self, origin: Array, sides: Array) -> Array:
        """Return the pixels from the point `origin` on, NaN outside the image."""
        start, stop = np.maximum(origin, 0), np.minimum(origin + sides, self.sides)
        region = np.full(sides[::-1], np.nan, self.source.dtype)
        if (start < stop).all():
            if self.values is None:
                box = Box(to_shape_zyx([*start, 0][2::-1]), to_shape_zyx([*stop, 1][2::-1]))
                values = self.source.read(box).fill_invalid(np.nan)
            else:
                values = self.values[_create_index(start, stop)]
            region[_create_index(start - origin, stop - origin)] = values
        return region

    def read_all(self) -> Array:
        """Return the whole image."""
        return self.read_region(0 * self.sides, self.sides)


@internal_dataclass
class Level:
    """Both images at one resolution.

    Attributes:
        factors: The full-resolution pixels per pixel, along (x, y) or (x, y, z).
        pixel_size: The size of a pixel along those axes, relative to its smallest side.
    """

    before: GrayImage
    after: GrayImage
    factors: Array
    pixel_size: Array

    @property
    def scaling(self) -> Array:
        """The matrix from this level's points to full-resolution points."""
        matrix = np.diag([*self.factors, 1.0])
        matrix[:-1, -1] = (self.factors - 1) / 2
        return matrix


class Pyramid:
    """Levels by index, from 0 for the full resolution. Each is computed when it is first requested.

    Attributes:
        dimension_count: 2 or 3.
        pixel_size: That of level 0.
        level_count: The number of levels.
        search_index: The finest level of at most `max_search_pixel_count` pixels.
    """

    def __init__(
        self,
        before: Source,
        after: Source,
        mask: Source | None,
        pixel_size: Array,
        parameters: RegistrationParameters,
    ) -> None:
        """`pixel_size` is (x, y, z), in any unit."""
        self._parameters = parameters
        self._sources = [_convert_to_gray(source, parameters) for source in (apply_mask(before, mask), after)]
        is_volume = min(before.spatial_shape[0], after.spatial_shape[0]) >= parameters.min_plane_count
        self.dimension_count = count = 3 if is_volume else 2
        if not is_volume:
            self._sources = [
                self._downsample_source(source, (source.spatial_shape[0], 1, 1)) for source in self._sources
            ]
        self.pixel_size: Array = pixel_size[:count] / pixel_size[:count].min()
        shapes = np.array([source.spatial_shape[::-1][:count] for source in self._sources])
        self._factors = _plan_factors(shapes.min(axis=0), self.pixel_size, parameters)
        self.level_count = len(self._factors)
        pixel_counts = shapes.prod(axis=1).max() / np.prod(self._factors, axis=1)
        self._is_loaded = pixel_counts <= parameters.max_loaded_pixel_count
        self.search_index = int(np.count_nonzero(pixel_counts[:-1] > parameters.max_search_pixel_count))
        self._levels: dict[int, Level] = {}

    def get_level(self, index: int) -> Level:
        """Return the level with `index`."""
        if index not in self._levels:
            sources, factors = self._sources, self._factors[index]
            if index and self._is_loaded[index - 1]:
                finer = self.get_level(index - 1)
                sources, factors = [finer.before.source, finer.after.source], factors // finer.factors
            cell_shape = to_shape_zyx([*factors, 1][2::-1])
            before, after = (
                GrayImage(
                    self._downsample_source(source, cell_shape),
                    len(factors),
                    is_loaded=self._is_loaded[index],
                )
                for source in sources
            )
            pixel_size = self.pixel_size * self._factors[index]
            self._levels[index] = Level(before, after, self._factors[index], pixel_size / pixel_size.min())
        return self._levels[index]

    @cached_property
    def valid_bounds(self) -> list[Array]:
        """For each image, the corners [2, D] of its valid bounding box, as fractions of its sides."""
        level = self.get_level(self.search_index)
        bounds = []
        for image in (level.before, level.after):
            valid = np.isfinite(image.read_all()).reshape(image.source.spatial_shape)
            corners = []
            for other_axes in ((0, 1), (0, 2), (1, 2))[: self.dimension_count]:
                profile = valid.any(axis=other_axes)
                corners.append([profile.argmax() / len(profile), 1 - profile[::-1].argmax() / len(profile)])
            bounds.append(np.transpose(corners))
        return bounds

    def _downsample_source(self, source: Source, factors: ShapeZYX) -> Source:
        return create_binned_source(source, factors, self._parameters.min_valid_fraction)


def _create_index(start: Array, stop: Array) -> tuple[slice, ...]:
    return tuple(map(slice, start.tolist(), stop.tolist(), strict=True))[::-1]


def _convert_to_gray(source: Source, parameters: RegistrationParameters) -> Source:
    """Return a lazy floating-point mean of evenly spaced channels."""
    step = math.ceil(source.channel_count / parameters.max_channel_count)
    dtype = np.result_type(source.dtype, np.float32)

    def compute_channel_mean(_: Box, block: Block) -> Block:
        block = block.crop((slice(None, None, step),))
        channels = block.fill_invalid(0)
        total = np.zeros((1, *channels.shape[1:]), dtype)
        for channel in channels:
            total += channel * dtype.type(1 / len(channels))
        return Block(total, intersect_valid_masks(block))

    return map_blocks(compute_channel_mean, source, dtype=dtype)


def _plan_factors(shape: Array, pixel_size: Array, parameters: RegistrationParameters) -> list[Array]:
    """Return the factors of each level. Finer axes are halved first, so that pixels approach a cube."""
    levels = [np.ones(len(shape), int)]
    min_pixel_count = parameters.min_level_side[len(shape) - 2] ** len(shape)
    while True:
        factors = levels[-1]
        sizes = np.where(shape // factors >= 2 * parameters.min_patch_side, pixel_size * factors, np.inf)
        is_halved = sizes < 1.5 * sizes.min()
        factors = factors * (1 + is_halved)
        if not is_halved.any() or np.prod(shape // factors) < min_pixel_count:
            return levels
        levels.append(factors)
