"""Gaussian and morphological filters on arrays [..., Z, Y, X], with sizes that adapt to the geometry."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import cv2
import numpy as np

from brightcli.blocks import Array, Mask, ShapeZYX
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.spatial.spacing import Spacing

type TripleZYX = tuple[float, float, float]

# A Gaussian reduces white noise as much as a box that is this many sigmas wide.
_WIDTH_PER_SIGMA = 2 * math.sqrt(math.pi)
_RADIUS_PER_SIGMA = 2.45
# A narrower Gaussian gives its neighbors less than 2% of the weight, and is skipped.
_MIN_SIGMA = 0.33
# A Gaussian from this sigma on is computed at half the resolution, in the pyramid of Burt and Adelson.
_MIN_REDUCED_SIGMA = 1.9
_MIN_REDUCIBLE_SIDE = 32
# Smaller planes are padded and filtered as one, because each call has a fixed cost.
_MIN_PLANE_SIZE = 8192
_IDENTITY_KERNEL = np.ones(1, np.float32)
_DIFFERENCE_KERNEL = np.array([-0.5, 0, 0.5], np.float32)


@dataclass(frozen=True)
class FilterGeometry:
    """Converts filter sizes that are given for a 2-D image with square pixels.

    A converted filter covers the same number of pixels, and the same physical length along each axis. One
    set of sizes therefore serves images, anisotropic volumes and single rows.

    Attributes:
        spatial_shape: The shape of the whole image.
        steps: The distance between pixels along z, y and x, in any unit.
    """

    spatial_shape: ShapeZYX
    steps: TripleZYX = (1.0, 1.0, 1.0)

    @classmethod
    def from_spacing(cls, spatial_shape: ShapeZYX, spacing: Spacing | None) -> FilterGeometry:
        """Return the geometry of an image. Without `spacing`, pixels are cubes."""
        if spacing is None:
            return cls(spatial_shape)
        return cls(spatial_shape, (spacing.z or spacing.x, spacing.y, spacing.x))

    @property
    def thickest_axes(self) -> list[int]:
        """The axes along which the slices of a volume are stacked: those with the longest step."""
        if min(self.spatial_shape) == 1:
            return []
        return [axis for axis, step in enumerate(self.steps) if step > 0.9 * max(self.steps)]

    @cached_property
    def reduced(self) -> FilterGeometry:
        """The geometry at half the resolution. Only a 2-D image with nearly square pixels is reduced."""
        plane_count, *sides = self.spatial_shape
        if (
            plane_count > 1
            or min(sides) < _MIN_REDUCIBLE_SIDE
            or not 0.9 < self.steps[1] / self.steps[2] < 1.1
        ):
            return self
        return FilterGeometry(_compute_reduced_shape(self.spatial_shape), self.steps)

    def get_sigmas(self, scale: float) -> TripleZYX:
        """Return the sigma along each axis of the Gaussian that corresponds to the 2-D sigma `scale`."""
        z, y, x = _solve_widths(self, scale * _WIDTH_PER_SIGMA)
        return z / _WIDTH_PER_SIGMA, y / _WIDTH_PER_SIGMA, x / _WIDTH_PER_SIGMA

    def get_radii(self, radius: float) -> ShapeZYX:
        """Return the radius along each axis of the box that corresponds to a square of `radius`."""
        return to_shape_zyx(round(width / 2 - 0.45) for width in _solve_widths(self, 2 * radius + 1))

    def get_halo(self, scales: tuple[float, ...] = (), radii: tuple[float, ...] = ()) -> ShapeZYX:
        """Return the halo of a chain of Gaussians of `scales` and boxes of `radii`."""
        parts = [get_gaussian_radii(self.get_sigmas(scale)) for scale in scales]
        parts += [self.get_radii(radius) for radius in radii]
        return to_shape_zyx(sum(part[axis] for part in parts) for axis in range(3))


def _compute_reduced_shape(shape: ShapeZYX) -> ShapeZYX:
    return shape[0], (shape[1] + 1) // 2, (shape[2] + 1) // 2


@cache
def _solve_widths(geometry: FilterGeometry, width: float) -> list[float]:
    """Return the sides of the physical cube, clipped to the image, that has `width` squared pixels."""
    axes = list(zip(geometry.steps, geometry.spatial_shape, strict=True))
    low, high = 0.0, max(geometry.steps) * width**2
    for _ in range(50):
        length = (low + high) / 2
        widths = [min(max(length / step, 1), size) for step, size in axes]
        low, high = (length, high) if math.prod(widths) < width**2 else (low, length)
    return [round(width, 6) for width in widths]


@cache
def get_gaussian_radii(sigmas: TripleZYX) -> ShapeZYX:
    """Return the radius along each axis at which `filter_gaussian` truncates its kernel."""
    return to_shape_zyx(int(_RADIUS_PER_SIGMA * sigma + 0.5) if sigma > _MIN_SIGMA else 0 for sigma in sigmas)


@cache
def get_gaussian_kernels(sigmas: TripleZYX) -> list[Array]:
    """Return the float32 kernel of `filter_gaussian` along each axis."""
    return [
        np.asarray(cv2.getGaussianKernel(2 * radius + 1, sigma, cv2.CV_32F)).ravel()
        for radius, sigma in zip(get_gaussian_radii(sigmas), sigmas, strict=True)
    ]


def filter_separable(values: Array, kernels: list[Array], border: int = cv2.BORDER_REFLECT) -> Array:
    """Return float `values` correlated with one kernel along each of z, y and x."""

    def filter_plane(plane: Array, result: Array, y_kernel: Array, x_kernel: Array) -> None:
        cv2.sepFilter2D(plane, -1, x_kernel, y_kernel, dst=result, borderType=border)

    return _apply_along_axes(filter_plane, values, kernels, border == cv2.BORDER_REFLECT)


def filter_gaussian(values: Array, sigmas: TripleZYX) -> Array:
    """Return float `values` smoothed by a Gaussian, with reflection at the borders."""
    return filter_separable(values, get_gaussian_kernels(sigmas))


def filter_gradient(values: Array, axis: int) -> Array:
    """Return the central difference of float `values` along `axis`: 0 for z, 1 for y or 2 for x."""
    kernels = [_DIFFERENCE_KERNEL if index == axis else _IDENTITY_KERNEL for index in range(3)]
    return filter_separable(values, kernels)


def dilate_box(values: Array, radii: ShapeZYX) -> Array:
    """Return the maximum of `values`, boolean or float, over the box of `radii` around each pixel."""
    return _apply_morphology(cv2.MORPH_DILATE, values, radii)


def erode_box(values: Array, radii: ShapeZYX) -> Array:
    """Return the minimum over the box of `radii`. Pixels beyond the border are ignored."""
    return _apply_morphology(cv2.MORPH_ERODE, values, radii)


def _apply_morphology(operation: int, values: Array, radii: ShapeZYX) -> Array:
    def filter_plane(plane: Array, result: Array, y_kernel: Array, x_kernel: Array) -> None:
        cv2.morphologyEx(plane, operation, y_kernel[:, None] * x_kernel, dst=result)

    numeric = values.view(np.uint8) if values.dtype == bool else values
    kernels = [np.ones(2 * radius + 1, np.uint8) for radius in radii]
    return _apply_along_axes(filter_plane, numeric, kernels, True).view(values.dtype)


def _apply_along_axes(
    filter_plane: Callable[[Array, Array, Array, Array], None],
    values: Array,
    kernels: list[Array],
    can_reflect: bool,
) -> Array:
    """Apply a 2-D OpenCV filter to each plane, then along z to each volume viewed as (Z, Y * X).

    `can_reflect` says that reflected rows at the borders of a plane leave its result unchanged.
    """
    plane_count, row_count, column_count = values.shape[-3:]
    passes = (
        ((row_count, column_count), kernels[1], kernels[2]),
        ((plane_count, row_count * column_count), kernels[0], _IDENTITY_KERNEL),
    )
    for (height, width), y_kernel, x_kernel in passes:
        if len(y_kernel) == len(x_kernel) == 1:
            continue
        if width < min(height, 8):  # OpenCV vectorizes along rows, so narrow planes are transposed.
            planes = np.ascontiguousarray(values.reshape(-1, height, width).swapaxes(1, 2))
            y_kernel, x_kernel = x_kernel, y_kernel
        else:
            planes = np.ascontiguousarray(values).reshape(-1, height, width)
        if can_reflect and len(planes) > 3 and planes[0].size < _MIN_PLANE_SIZE:
            radius = len(y_kernel) // 2
            padded = planes.take(_get_reflected_indices(planes.shape[1], radius), axis=1)
            results = np.empty_like(padded)
            stacked_shape = -1, planes.shape[2]
            filter_plane(padded.reshape(stacked_shape), results.reshape(stacked_shape), y_kernel, x_kernel)
            results = results[:, radius : radius + planes.shape[1]]
        else:
            results = np.empty_like(planes)
            for plane, result in zip(planes, results, strict=True):
                filter_plane(plane, result, y_kernel, x_kernel)
        values = (results if planes.shape[1] == height else results.swapaxes(1, 2)).reshape(values.shape)
    return values


@lru_cache(maxsize=256)
def _get_reflected_indices(size: int, radius: int) -> Array:
    return np.pad(np.arange(size), radius, "symmetric")


def _resample_planes(resample: Callable[..., object], values: Array, shape: ShapeZYX) -> Array:
    results = np.empty((*values.shape[:-3], *shape), values.dtype)
    planes = values.reshape(-1, *values.shape[-2:])
    for plane, result in zip(planes, results.reshape(-1, *shape[1:]), strict=True):
        resample(plane, result, shape[:0:-1])
    return results


@lru_cache(maxsize=256)
def _compute_border_inflation(size: int, sigma: float) -> Array:
    kernel = get_gaussian_kernels((0, 0, sigma))[2]
    return np.asarray(1 / np.convolve(np.ones(size, np.float32), kernel)[len(kernel) // 2 :][:size])


class BlockFilters:
    """The filters of one block, which exclude its invalid pixels. Sizes are as in `FilterGeometry`.

    Smooth fields are computed on a reduced grid: `reduce` takes values there, the filters `reduced` apply
    to them, and `expand` takes them back. If the geometry cannot be reduced, both grids are the same.

    Args:
        geometry: The geometry of the image.
        shape: The shape of the block.
        weights: [Z, Y, X]: the valid fraction of each pixel, or None if all pixels are valid.

    Attributes:
        valid: [Z, Y, X], or None if all pixels are valid.
        reduction_factor: The side of a pixel of the reduced grid: 1 or 2.
    """

    def __init__(self, geometry: FilterGeometry, shape: ShapeZYX, weights: Array | None) -> None:
        self.geometry = geometry
        self.shape = shape
        self.valid: Mask | None = None if weights is None else weights.astype(bool, copy=False)
        self.reduction_factor = 1 if geometry.reduced is geometry else 2
        self._weights = None if weights is None else weights.astype(np.float32, copy=False)
        self._coverages: dict[float, Array] = {}

    @property
    def reduced(self) -> BlockFilters:
        """The filters of the reduced grid, whose sizes are in its own pixels."""
        return self if self.reduction_factor == 1 else self._halved

    @cached_property
    def _halved(self) -> BlockFilters:
        shape = _compute_reduced_shape(self.shape)
        weights = None if self._weights is None else _resample_planes(cv2.pyrDown, self._weights, shape)
        return BlockFilters(self.geometry.reduced, shape, weights)

    def reduce(self, values: Array, scale: float) -> Array:
        """Return `smooth(values, scale)` on the reduced grid. Halving and `expand` each smooth by 1 pixel."""
        if self.reduction_factor == 1:
            return self.smooth(values, scale)
        reduced = self.reduced
        weighted = values if self._weights is None else values * self._weights
        means = _resample_planes(cv2.pyrDown, weighted, reduced.shape)
        if reduced._weights is not None:
            means /= reduced._weights.clip(1e-6, 1)
        return reduced.smooth(means, math.sqrt(max(scale**2 - 2, 0)) / 2)

    def expand(self, values: Array) -> Array:
        """Return `values` of the reduced grid, interpolated at the pixels of the block."""
        return values if self.reduction_factor == 1 else _resample_planes(cv2.pyrUp, values, self.shape)

    def smooth_reduced(self, values: Array, scale: float) -> Array:
        """Return `values` of the reduced grid, smoothed by `scale` pixels of the block."""
        return self.reduced.smooth(values, scale / self.reduction_factor)

    def smooth(self, values: Array, scale: float) -> Array:
        """Return the Gaussian mean of the valid, finite `values`; `values` itself if `scale` is 0."""
        if not scale:
            return values
        if scale >= _MIN_REDUCED_SIGMA and self.reduction_factor > 1:
            return self.expand(self.reduce(values, scale))
        sigmas = self.geometry.get_sigmas(scale)
        if self._weights is None:
            return filter_gaussian(values, sigmas)
        means = filter_gaussian(values * self._weights, sigmas)
        means /= self.compute_coverage(scale)
        return means

    def compute_coverage(self, scale: float) -> Array:
        """Return the weight of the valid pixels in the Gaussian around each pixel. Some must be invalid."""
        if scale not in self._coverages:
            coverage = BlockFilters(self.geometry, self.shape, None).smooth(np.asarray(self._weights), scale)
            self._coverages[scale] = coverage.clip(1e-6, 1)
        return self._coverages[scale]

    def apply_inflation(self, values: Array, scale: float, exponent: float = 1) -> None:
        """Multiply `values` [Z, Y, X] by a power of the factor by which `smooth` is noisier near borders."""
        sigmas = self.geometry.get_sigmas(scale)
        for axis, radius in enumerate(get_gaussian_radii(sigmas)):
            if radius:
                size, lines = self.shape[axis], values.swapaxes(axis, 2)
                factors = _compute_border_inflation(size, sigmas[axis])
                for border in np.s_[:radius], np.s_[max(size - radius, radius) :]:
                    lines[..., border] *= factors[border] ** exponent
        if self._weights is not None:
            values *= self.compute_coverage(scale) ** -exponent

    def dilate(self, values: Array, radius: float) -> Array:
        """Return the maximum over a box around each pixel."""
        return dilate_box(values, self.geometry.get_radii(radius))

    def erode(self, values: Array, radius: float) -> Array:
        """Return the minimum over a box around each pixel."""
        return erode_box(values, self.geometry.get_radii(radius))
