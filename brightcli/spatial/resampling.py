"""Lazy resampling of an image onto another grid.

Points are (x, y) or (x, y, z) in pixel indices: the center of the first pixel is 0.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Literal

import numpy as np

from brightcli.blocks import Array, Block, BlockCollector, Box, Mask, ShapeZYX, Source, map_blocks
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.structures import internal_dataclass

type Interpolation = Literal["cubic", "nearest"]
type PointFunction = Callable[[Array], Array]
# Takes target points to source points, as `resample_source` describes.
type GridMapping = Array | PointFunction
# Returns the source's z, y and x at the pixels of a target box, as arrays that broadcast to its shape.
type _CoordinateFunction = Callable[[Box], list[Array]]

# OpenCV's limit on the side of an image in `remap`.
_MAX_REMAP_SIDE = 32766
# Coordinates up to that limit are exact in float32 at this resolution, whatever the origin of the block.
_STEPS_PER_PIXEL = 256
# The parameter of OpenCV's cubic convolution kernel.
_CUBIC_SLOPE = -0.75


@internal_dataclass
class ResamplingParameters:
    """The tuning constants of resampling. Lengths are in source pixels.

    Attributes:
        max_chunk_pixel_count: The number of target pixels that are computed at once.
        max_read_value_count: The number of source values that are read at once.
        max_lattice_point_count: The approximate number of points at which a function is evaluated.
        matrix_tolerance: A mapping that is this close to an affine or an integer one is replaced with it.
        max_lattice_stretch: A lattice edge that is this many times longer than the median is a discontinuity.
        min_antialiasing_scale: Along an axis with fewer source pixels per target pixel, nothing is filtered.
        min_border_margin: A point this far beyond the center of a border pixel still has a counterpart.
    """

    max_chunk_pixel_count: int = 1 << 17
    max_read_value_count: int = 1 << 20
    max_lattice_point_count: int = 1 << 16
    matrix_tolerance: float = 0.002
    max_lattice_stretch: float = 16.0
    min_antialiasing_scale: float = 1.1
    min_border_margin: float = 0.125


def resample_source(
    source: Source,
    spatial_shape: ShapeZYX,
    map_coordinates: GridMapping,
    *,
    interpolation: Interpolation = "cubic",
    parameters: ResamplingParameters | None = None,
) -> Source:
    """Return a lazy view of `source` on another grid. Its values do not depend on the boxes that are read.

    Args:
        source: The image.
        spatial_shape: The (Z, Y, X) of the target grid.
        map_coordinates: Takes target points to source points. A 3 x 3 matrix acts on (x, y, 1) in every
            plane, and a 4 x 4 matrix on (x, y, z, 1); either may be projective. A smooth function takes and
            returns [N, 2] if both grids have one plane, otherwise [N, 3], with NaN or infinity where it is
            undefined. It is called once, before this function returns.
        interpolation: "cubic" for intensities, with area averaging where the source is finer;
            "nearest" for masks, labels and quality bands.
        parameters: The tuning constants.

    Returns:
        `source` itself if the grids are identical. Integer shifts, flips, axis permutations and "nearest"
        copy values and keep the dtype. Otherwise the dtype is floating-point, and values exceed neither the
        range of an integer dtype nor the level of an adjacent clipped area. A pixel is invalid if it lies
        outside `source` or depends on an invalid pixel.
    """
    parameters = parameters or ResamplingParameters()
    compute_coordinates: _CoordinateFunction
    if callable(map_coordinates):
        dimension_count = 2 if spatial_shape[0] == source.spatial_shape[0] == 1 else 3
        lattice = _Lattice(map_coordinates, spatial_shape, dimension_count, parameters)
        matrix = lattice.fit_matrix(parameters.matrix_tolerance)
        compute_coordinates = lattice.interpolate_coordinates
    else:
        matrix = expand_matrix(np.asarray(map_coordinates, float))
    if matrix is not None:
        corners = np.argwhere(np.ones((2, 2, 2))) * np.subtract(spatial_shape[::-1], 1)
        if (rounded := round_matrix(matrix, corners, parameters.matrix_tolerance)) is not None:
            if spatial_shape == source.spatial_shape and np.array_equal(rounded, np.eye(4)):
                return source
            matrix, interpolation = rounded, "nearest"
        compute_coordinates = partial(_compute_matrix_coordinates, matrix)
    return _ResampledSource(source, spatial_shape, compute_coordinates, interpolation, parameters)


def expand_matrix(matrix: Array) -> Array:
    """Return the 4 x 4 form of `matrix`. One that is 3 x 3 leaves z unchanged."""
    if len(matrix) == 4:
        return matrix
    embedded = np.eye(4)
    embedded[np.ix_([0, 1, 3], [0, 1, 3])] = matrix
    return embedded


def reduce_matrix(matrix: Array) -> Array:
    """Return the 3 x 3 form of the 4 x 4 `matrix`, for the plane z = 0."""
    return np.asarray(matrix[np.ix_([0, 1, 3], [0, 1, 3])])


def compose_mapping(mapping: GridMapping | None, matrix: Array) -> GridMapping:
    """Return the mapping that applies `matrix`, and then `mapping` unless that is None."""
    if mapping is None:
        return matrix
    expanded = expand_matrix(matrix)
    if not callable(mapping):
        return np.asarray(expand_matrix(mapping) @ expanded)
    return lambda points: mapping(
        transform_points(expanded if points.shape[1] == 3 else reduce_matrix(expanded), points)
    )


def approximate_mapping(mapping: GridMapping, target_shape: ShapeZYX, source_shape: ShapeZYX) -> Array:
    """Return `mapping` as a 4 x 4 matrix. For a function, that is the least-squares affine fit."""
    if not callable(mapping):
        return expand_matrix(mapping)
    dimension_count = 2 if target_shape[0] == source_shape[0] == 1 else 3
    parameters = ResamplingParameters(max_lattice_point_count=1 << 10)
    return _Lattice(mapping, target_shape, dimension_count, parameters).fit_affine_matrix()


def measure_pixel_sizes(matrix: Array, target_shape: ShapeZYX) -> Array:
    """Return the principal lengths of a source pixel, in target pixels, at the center of the target.

    `matrix` is 4 x 4 and takes target points to source points. A target of one plane gives two lengths.
    """
    center = (np.array(target_shape[::-1]) - 1) / 2
    steps = np.eye(3)[: 2 if target_shape[0] == 1 else 3]
    jacobian = transform_points(matrix, center + steps) - transform_points(matrix, center[None])
    return np.asarray(1 / np.linalg.svdvals(jacobian))


def transform_points(matrix: Array, points: Array) -> Array:
    """Apply the homogeneous `matrix` [D + 1, D + 1] to `points` [N, D]."""
    mapped = points @ matrix[:, :-1].T + matrix[:, -1]
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(mapped[:, :-1] / mapped[:, -1:])


def round_matrix(matrix: Array, points: Array, tolerance: float) -> Array | None:
    """Return the integer shift, flip or axis permutation within `tolerance` of `matrix` at all `points`.

    The result is None if there is none.
    """
    mapped = transform_points(matrix, points)
    linear = np.rint(matrix[:-1, :-1])
    if not np.isfinite(mapped).all() or not np.array_equal(linear @ linear.T, np.eye(len(linear))):
        return None
    offsets = mapped - points @ linear.T
    rounded = np.eye(len(matrix))
    rounded[:-1, :-1], rounded[:-1, -1] = linear, np.rint(offsets.mean(axis=0))
    errors = np.abs(offsets - rounded[:-1, -1])
    return rounded + 0.0 if errors.max() <= tolerance else None  # The addition removes negative zeros.


def create_binned_source(source: Source, factors: ShapeZYX, min_valid_fraction: float = 1.0) -> Source:
    """Return a lazy view of the means of cells of `factors` pixels; `source` if all factors are 1.

    Incomplete cells at the end of an axis are dropped. A cell is valid if at least `min_valid_fraction` of
    its pixels are.
    """
    return source if max(factors) == 1 else _BinnedSource(source, factors, min_valid_fraction)


class _BinnedSource(Source):
    def __init__(self, source: Source, factors: ShapeZYX, min_valid_fraction: float) -> None:
        shape = (source.channel_count, *to_shape_zyx(np.floor_divide(source.spatial_shape, factors)))
        super().__init__(shape, np.result_type(source.dtype, np.float32), source.name)
        self._source, self._factors = source, factors
        self._cell_size = math.prod(factors)
        self._min_valid_count = min_valid_fraction * self._cell_size

    def read(self, box: Box) -> Block:
        value_count = box.size * self._cell_size * self.channel_count
        if box.size > 1 and value_count > ResamplingParameters.max_read_value_count:
            return _read_halves(self, box, next(axis for axis in range(3) if box.shape[axis] > 1))
        block = self._source.read(Box(*(to_shape_zyx(np.multiply(corner, self._factors)) for corner in box)))
        sums = self._sum_cells(block.fill_invalid(0))
        if block.valid is None:
            return Block((sums / self._cell_size).astype(self.dtype))
        counts = self._sum_cells(block.valid)
        means = sums / np.maximum(counts, 1)
        return Block(means.astype(self.dtype), counts >= self._min_valid_count)

    def _sum_cells(self, data: Array) -> Array:
        for axis, factor in enumerate(self._factors, 1):
            if factor > 1:
                first, *others = (_select_range(data, axis, slice(i, None, factor)) for i in range(factor))
                data = first.astype(float)
                for other in others:
                    data += other
        return data


class _Lattice:
    """The values of a smooth function on a coarse lattice that spans the target grid."""

    def __init__(
        self, function: PointFunction, shape: ShapeZYX, dimension_count: int, parameters: ResamplingParameters
    ) -> None:
        side = round(parameters.max_lattice_point_count ** (1 / dimension_count))
        self._nodes = [np.linspace(0, size - 1, min(size, side)) for size in shape]
        mesh = np.meshgrid(*self._nodes, indexing="ij")
        self._points = np.stack(mesh[::-1], axis=-1).reshape(-1, 3)
        self._mapped = np.zeros_like(self._points)
        self._mapped[:, :dimension_count] = function(self._points[:, :dimension_count].copy())
        self._mapped[~np.isfinite(self._mapped).all(axis=1)] = np.nan
        self._values = self._mapped.reshape(*mesh[0].shape, 3)
        # Interpolation across a discontinuity, such as the antimeridian, would sweep over the whole source.
        for axis in range(3):
            lengths = np.linalg.norm(np.diff(self._values, axis=axis), axis=-1)
            if (lengths > 0).any():
                is_jump = lengths > parameters.max_lattice_stretch * np.median(lengths[lengths > 0])
                _select_range(self._values, axis, slice(1, None))[is_jump] = np.nan

    def fit_affine_matrix(self) -> Array:
        """Return the 4 x 4 affine matrix that is nearest to the function where that is defined."""
        is_defined = ~np.isnan(self._mapped[:, 0])
        points = self._points[is_defined]
        design = np.column_stack([points, np.ones(len(points))])
        matrix = np.eye(4)
        matrix[:3] += np.linalg.lstsq(design, self._mapped[is_defined] - points)[0].T
        return matrix

    def fit_matrix(self, tolerance: float) -> Array | None:
        """Return the 4 x 4 affine matrix within `tolerance` of the function, or None if there is none."""
        if np.isnan(self._mapped).any():
            return None
        matrix = self.fit_affine_matrix()
        errors = np.abs(transform_points(matrix, self._points) - self._mapped)
        return matrix if errors.max() <= tolerance else None

    def interpolate_coordinates(self, box: Box) -> list[Array]:
        """Return the source's z, y and x in `box`, by multilinear interpolation."""
        positions = [
            np.interp(np.arange(start, stop), nodes, np.arange(len(nodes)))
            for start, stop, nodes in zip(*box, self._nodes, strict=True)
        ]
        window = tuple(slice(int(position[0]), int(position[-1]) + 2) for position in positions)
        values = np.moveaxis(self._values[window], -1, 0)
        for axis, position in enumerate(positions, 1):
            position -= int(position[0])
            lower, upper = (
                values.take(rounding(position).astype(int), axis) for rounding in (np.floor, np.ceil)
            )
            fractions = (position % 1).reshape(-1, *[1] * (3 - axis))
            values = lower + fractions * (upper - lower)
        return list(values[::-1])


def _compute_matrix_coordinates(matrix: Array, box: Box) -> list[Array]:
    """Return the source's z, y and x in `box`. Each has length 1 along the axes on which it is constant."""
    indices = np.ix_(*map(np.arange, box.start, box.stop, strict=True))
    rows = []
    for row in matrix:
        terms = (weight * index for weight, index in zip(row[2::-1], indices, strict=True) if weight)
        rows.append(sum(terms, np.full((1, 1, 1), row[3])))
    if not matrix[3, :3].any():
        return [row / matrix[3, 3] for row in rows[2::-1]]
    # Points beyond the horizon have no counterpart.
    divisor = np.where(rows[3] > 0, rows[3], np.nan)
    is_planar = np.array_equal(matrix[2], [0, 0, 1, 0]) and not matrix[3, 2]
    return [rows[2] if is_planar else rows[2] / divisor, rows[1] / divisor, rows[0] / divisor]


def _measure_scales(compute_coordinates: _CoordinateFunction, shape: ShapeZYX) -> Array:
    """Return the median number of source pixels per target pixel, along the source's z, y and x."""
    samples = []
    for fraction in np.linspace(0.1, 0.9, 5):
        start = to_shape_zyx(fraction * np.maximum(np.subtract(shape, 2), 0))
        box = Box(start, to_shape_zyx(np.minimum(np.add(start, 2), shape)))
        cell = np.stack([np.broadcast_to(values, box.shape) for values in compute_coordinates(box)])
        steps = np.stack([cell[:, -1, 0, 0], cell[:, 0, -1, 0], cell[:, 0, 0, -1]]) - cell[:, 0, 0, 0]
        if np.isfinite(steps).all():
            samples.append(np.linalg.norm(steps, axis=0))
    return np.asarray(np.median(samples, axis=0)) if samples else np.ones(3)


def _filter_block(weights: Array, _: Box, block: Block) -> Block:
    """Convolve each axis with (w, 1 - 2 w, w), where w is its element of `weights`."""
    data, valid = block.fill_invalid(0).astype(np.result_type(block.data, np.float32)), block.valid
    for axis in np.flatnonzero(weights) + 1:
        padding = [(1, 1) if index == axis else (0, 0) for index in range(4)]
        curvature = np.diff(np.pad(data, padding, "edge"), 2, axis)
        data = data + float(weights[axis - 1]) * curvature
        if valid is not None:
            valid = _erode_axis(valid, int(axis), (1, 1))
    return Block(data, valid)


class _ResampledSource(Source):
    def __init__(
        self,
        source: Source,
        spatial_shape: ShapeZYX,
        compute_coordinates: _CoordinateFunction,
        interpolation: Interpolation,
        parameters: ResamplingParameters,
    ) -> None:
        self._is_cubic = interpolation == "cubic"
        dtype = np.result_type(source.dtype, np.float32) if self._is_cubic else source.dtype
        super().__init__((source.channel_count, *spatial_shape), dtype, source.name)
        self.working_channel_count = source.working_channel_count
        self._compute_coordinates, self._parameters = compute_coordinates, parameters
        self._limits = np.iinfo(source.dtype) if source.dtype.kind in "iu" else None
        self._factors, self._margins = np.ones(3, int), np.full(3, 0.5)
        if self._is_cubic:
            scales = _measure_scales(compute_coordinates, spatial_shape)
            self._factors = np.clip((scales + 0.01).astype(int), 1, source.spatial_shape)
            source = create_binned_source(source, to_shape_zyx(self._factors))
            scales = np.minimum(scales / self._factors, 2)
            # This filter adds the variance by which a target pixel's area exceeds that of a bin.
            weights = np.where(scales < parameters.min_antialiasing_scale, 0, (scales**2 - 1) / 24)
            if weights.any():
                kernel, halo = partial(_filter_block, weights), to_shape_zyx(weights > 0)
                source = map_blocks(kernel, source, halo=halo, channel_count=self.channel_count, dtype=dtype)
            # A target pixel has a counterpart if the source covers its area.
            self._margins = np.maximum((1 - scales) / 2, parameters.min_border_margin)
        self._source = source

    def read(self, box: Box) -> Block:
        longest_axis = int(np.argmax(box.shape))
        if box.size > self._parameters.max_chunk_pixel_count:
            return _read_halves(self, box, longest_axis)
        coordinates, inside = self._find_source_pixels(box)
        if not inside.any():
            return Block(np.zeros((self.channel_count, *box.shape), self.dtype), inside[None])
        is_complete = inside.all()
        if not is_complete:
            # Pixels without a counterpart read that of another pixel, so that they do not enlarge the input.
            index = np.unravel_index(inside.argmax(), box.shape)
            coordinates = [
                np.where(np.isnan(values), np.broadcast_to(values, box.shape)[index], values)
                for values in coordinates
            ]
        # In a plane the kernel always has 4 x 4 taps. Along z it has 4 only if it must interpolate.
        radii = np.array([(coordinates[0] % 1).any(), 1, 1]) * self._is_cubic
        start = np.array([math.floor(values.min()) for values in coordinates]) - radii
        stop = np.array([math.floor(values.max()) for values in coordinates]) + 2 * radii + 1
        plane_count, row_count, column_count = stop - start
        value_count = plane_count * row_count * column_count * self.channel_count
        max_side = max(plane_count * row_count, column_count, box.shape[0] * box.shape[1], box.shape[2])
        if box.size > 1 and (
            value_count > self._parameters.max_read_value_count or max_side > _MAX_REMAP_SIDE
        ):
            return _read_halves(self, box, longest_axis)
        block = self._read_padded(Box(to_shape_zyx(start), to_shape_zyx(stop)))
        coordinates = [values - origin for values, origin in zip(coordinates, start, strict=True)]
        if self._is_cubic:
            data, valid = _interpolate_block(block, coordinates, box.shape, self.dtype)
            if self._limits:
                np.clip(data, self._limits.min, self._limits.max, out=data)
        else:
            indices = _compute_flat_indices(coordinates, block.data.shape, box.shape)
            data = _get_flat_values(block.data, indices)
            valid = None if block.valid is None else _get_flat_values(block.valid, indices)
        if not is_complete:
            valid = inside[None] if valid is None else valid & inside
        return Block(data, valid)

    def _find_source_pixels(self, box: Box) -> tuple[list[Array], Mask]:
        """Return the quantized source coordinates, NaN if out of range, and where all three are in range."""
        coordinates, inside = [], np.ones(box.shape, bool)
        step_count = _STEPS_PER_PIXEL if self._is_cubic else 1
        for axis, values in enumerate(self._compute_coordinates(box)):
            factor, last = self._factors[axis], self._source.spatial_shape[axis] - 1
            if factor > 1:
                values = (values - (factor - 1) / 2) / factor
            values = np.floor(values * step_count + 0.5) / step_count
            in_range = np.abs(values - last / 2) <= last / 2 + self._margins[axis] + 1 / _STEPS_PER_PIXEL
            if not in_range.all():
                inside &= in_range
                values[~in_range] = np.nan
            coordinates.append(values)
        return coordinates, inside

    def _read_padded(self, box: Box) -> Block:
        """Read `box` of the input, which is extended by replicating its border."""
        clipped = box.expand_by_halo((0, 0, 0), self._source.spatial_shape)
        data, valid = self._source.read(clipped)
        if clipped == box:
            return Block(data, valid)
        widths = np.abs(np.subtract(box, clipped)).T
        padding = [(0, 0), *widths.tolist()]
        return Block(np.pad(data, padding, "edge"), None if valid is None else np.pad(valid, padding, "edge"))


def _interpolate_block(block: Block, coordinates: list[Array], shape: ShapeZYX, dtype: np.dtype) -> Block:
    """Evaluate `block` by cubic convolution (Keys, 1981). It must contain every tap of the kernel."""
    import cv2

    z, y, x = coordinates
    data = block.fill_invalid(0).astype(dtype, copy=False)
    row_count, column_count = data.shape[2:]
    z_fractions = z % 1
    # The planes are stacked vertically, so that one call interpolates within all of them.
    x_map, y_map = (
        np.broadcast_to(values, shape).astype(np.float32, order="C").reshape(-1, shape[2])
        for values in (x, y + np.floor(z) * row_count)
    )
    indices = _compute_flat_indices(coordinates, data.shape, shape)
    plane_size = row_count * column_count

    def interpolate_planes(offset: int) -> Array:
        rows = y_map + np.float32(offset * row_count)
        planes = [
            cv2.remap(channel.reshape(-1, column_count), x_map, rows, cv2.INTER_CUBIC) for channel in data
        ]
        values = np.reshape(planes, (-1, *shape))
        first_taps = indices + (offset * plane_size - column_count - 1)
        np.maximum(values, _get_flat_values(lower_bounds, first_taps), out=values)
        return np.asarray(np.minimum(values, _get_flat_values(upper_bounds, first_taps), out=values))

    lower_bounds, upper_bounds = -_compute_upper_bounds(-data), _compute_upper_bounds(data)
    result = interpolate_planes(0)
    if z_fractions.any():
        preceding, upper, following = map(interpolate_planes, (-1, 1, 2))
        result = _interpolate_between_planes(preceding, result, upper, following, z_fractions)
    if block.valid is None:
        return Block(result)
    # Along an axis on which a coordinate is an integer, only one tap has a nonzero weight.
    valid = block.valid[None]
    for axis, values in enumerate(coordinates, 2):
        if (is_fractional := values % 1 > 0).any():
            indices = indices + is_fractional * (len(valid) * data[0].size)
            valid = np.concatenate([valid, _erode_axis(valid, axis, (1, 2))])
    return Block(result, _get_flat_values(valid.swapaxes(0, 1), indices))


def _compute_upper_bounds(data: Array) -> Array:
    """Return, at the first tap of each 4 x 4 window, its maximum if that is a plateau, otherwise infinity.

    A plateau is a constant 2 x 2 square, as clipping leaves. A smooth peak may exceed its samples.
    """
    import cv2

    image = np.ascontiguousarray(data).reshape(-1, data.shape[3])
    maxima = cv2.dilate(image, np.ones((4, 4), np.uint8), anchor=(0, 0))
    square_minima = cv2.erode(image, np.ones((2, 2), np.uint8), anchor=(0, 0))
    plateaus = cv2.dilate(square_minima, np.ones((3, 3), np.uint8), anchor=(0, 0))
    return np.where(maxima == plateaus, maxima, np.inf).reshape(data.shape)


def _interpolate_between_planes(
    preceding: Array, lower: Array, upper: Array, following: Array, fractions: Array
) -> Array:
    """Interpolate from `lower` to `upper` by cubic convolution, without overshoot next to equal values."""
    t = fractions.astype(lower.dtype)
    s = 1 - t
    step = upper - lower
    slopes = s * (preceding - upper) + t * (following - lower)
    correction = _CUBIC_SLOPE * s * t * slopes
    smooth_step = t * t * (3 - 2 * t)
    values = lower + smooth_step * step + correction
    clamped = np.clip(values, np.minimum(lower, upper), np.maximum(lower, upper))
    has_plateau = (preceding == lower) | (step == 0) | (upper == following)
    return np.asarray(np.where(has_plateau, clamped, values))


def _compute_flat_indices(coordinates: list[Array], data_shape: tuple[int, ...], shape: ShapeZYX) -> Array:
    z, y, x = (values.astype(np.intp) for values in coordinates)
    rows = z * data_shape[2] + y
    return np.broadcast_to(rows * data_shape[3] + x, shape)


def _get_flat_values(data: Array, flat_indices: Array) -> Array:
    return data.reshape(len(data), -1).take(flat_indices, axis=1)


def _select_range(array: Array, axis: int, index: slice) -> Array:
    return array[(*[slice(None)] * axis, index)]


def _erode_axis(valid: Mask, axis: int, padding: tuple[int, int]) -> Mask:
    """Return where a pixel and the `padding` pixels before and after it along `axis` are all valid."""
    padded = np.pad(valid, [padding if index == axis else (0, 0) for index in range(valid.ndim)], "edge")
    length = valid.shape[axis]
    views = (_select_range(padded, axis, slice(start, start + length)) for start in range(sum(padding) + 1))
    return reduce(np.logical_and, views)


def _read_halves(source: Source, box: Box, axis: int) -> Block:
    """Read `box` in two parts, split along `axis`."""
    step = list(box.shape)
    step[axis] = -(-step[axis] // 2)
    collector = BlockCollector(source.channel_count, box, source.dtype)
    for half in box.split(to_shape_zyx(step)):
        collector.merge_result(collector.process_block(half, source.read(half)))
    return collector.block
