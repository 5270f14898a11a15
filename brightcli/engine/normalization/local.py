"""A gain and an offset that vary smoothly with position.

Both are estimated in a moving window, as in the kernel model of Harris and Van Niekerk's homonim. Here the
window's model also has a planar trend, which avoids a bias at borders, and it is reweighted as in
Cleveland's LOWESS, so that an object present in only one image is not absorbed.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, Block, Box, Source, map_blocks, materialize_source, sample_patches
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.engine.normalization.cells import CellMeans
from brightcli.engine.normalization.moments import Line
from brightcli.engine.normalization.order_statistics import compute_quantile
from brightcli.engine.normalization.pair_statistics import PairStatistics
from brightcli.engine.normalization.selection import PairSelector
from brightcli.structures import internal_dataclass


@internal_dataclass
class LocalParameters:
    """The tuning constants of the local fit.

    Attributes:
        max_cells_per_size: The number of cells that span `size`. Averaging in cells suppresses noise,
            misalignment and differences in sharpness.
        min_cells_per_size: To save time, cells grow to this limit if there are over `target_cell_count`.
        target_cell_count: See `min_cells_per_size`.
        max_cell_pixel_count: A bound on the pixels in a cell, which limits memory.
        sigma_per_size: The standard deviation of the Gaussian window, as a fraction of `size`.
        reweighting_count: The number of times that the fit is repeated with robust weights.
        outlier_scale: A cell's weight falls to a quarter at this multiple of the median absolute residual.
        half_confidence_r2: In a window with this r2, the gain is halfway between the window's estimate
            and the typical gain of the image.
        trend_penalty: The ridge penalty on the trend, relative to the variance of the window's coordinates.
        min_coverage: Where the window contains less data than this fraction, the global line takes over.
        pilot_cell_count: The size of the sample that gives the typical gain and the residual scales.
    """

    max_cells_per_size: int = 8
    min_cells_per_size: int = 4
    target_cell_count: int = 1 << 17
    max_cell_pixel_count: int = 1 << 18
    sigma_per_size: float = 0.2
    reweighting_count: int = 3
    outlier_scale: float = 8
    half_confidence_r2: float = 0.5
    trend_penalty: float = 0.01
    min_coverage: float = 1e-4
    pilot_cell_count: int = 1 << 14


class LocalFit(NamedTuple):
    """The result of `fit_local`.

    Attributes:
        coefficients: An image on a coarse grid that evenly divides the image, with the gain and the offset
            of each channel in consecutive channels.
        window_r2: For each channel, the median r2 within a window.
    """

    coefficients: Source
    window_r2: list[float]


class _Cells(NamedTuple):
    """The cell means [Z, Y, X] of one channel, minus the means of the images, and their weights."""

    x: Array
    y: Array
    weights: Array


class _WindowFit(NamedTuple):
    gains: Array
    offsets: Array
    r2: Array

    def compute_residuals(self, cells: _Cells) -> Array:
        residuals: Array = self.gains * cells.x + self.offsets - cells.y
        return residuals


def fit_local(
    selector: PairSelector, statistics: Sequence[PairStatistics], lines: Sequence[Line], size: float
) -> LocalFit:
    """Fit coefficients that vary over about `size` pixels, in bounded memory.

    Args:
        selector: The images and the pixel selection.
        statistics: The statistics of each channel.
        lines: The global line of each channel, which applies far from any usable pixel.
        size: The width of the window along every axis, in pixels of the images.
    """
    parameters = LocalParameters()
    spatial_shape = selector.image.spatial_shape
    size = min(size, 2 * max(spatial_shape))
    axis_count = sum(length > 1 for length in spatial_shape)
    max_side = parameters.max_cell_pixel_count ** (1 / axis_count)
    target_side = (selector.image.pixel_count / parameters.target_cell_count) ** (1 / axis_count)
    target_side = max(target_side, size / parameters.max_cells_per_size)
    side = max(1, round(min(target_side, size / parameters.min_cells_per_size, max_side)))
    cell_shape = to_shape_zyx(min(side, length) for length in spatial_shape)
    limits = [channel.active_limits for channel in statistics]
    cells = materialize_source(CellMeans(selector, limits, cell_shape), label="averaging cells")
    window = _Window(parameters.sigma_per_size * size / side)
    (pilot,) = sample_patches(cells, budget=parameters.pilot_cell_count)
    models = [
        _ChannelModel(means, channel, line, window, parameters)
        for means, channel, line in zip(np.split(pilot.data, len(lines)), statistics, lines, strict=True)
    ]
    radius = window.radius * (parameters.reweighting_count + 1)
    coefficients = map_blocks(
        partial(_fit_block, models),
        cells,
        halo=to_shape_zyx(radius if length > 1 else 0 for length in cells.spatial_shape),
        channel_count=2 * len(lines),
        dtype=np.float64,
    )
    return LocalFit(
        materialize_source(coefficients, label="fitting locally"), [model.window_r2 for model in models]
    )


def _fit_block(models: Sequence[_ChannelModel], _: Box, block: Block) -> Block:
    channels = zip(models, np.split(block.data, len(models)), strict=True)
    return Block(np.concatenate([model.fit_coefficients(means) for model, means in channels]))


class _Window:
    """A Gaussian window with the standard deviation `sigma`, in cells."""

    def __init__(self, sigma: float) -> None:
        self.radius = math.ceil(3 * sigma)
        coordinates = np.arange(-self.radius, self.radius + 1) / sigma
        kernel = np.exp(-np.square(coordinates) / 2)
        self._kernels = [kernel / kernel.sum() * coordinates**power for power in range(3)]

    def compute_sums(self, values: Array, *axes: int) -> Array:
        """Return the window sums of `values` [Z, Y, X] times the relative coordinate along each of `axes`."""
        import cv2

        z_kernel, y_kernel, x_kernel = (self._kernels[axes.count(axis)] for axis in range(3))
        apply_filter = partial(cv2.sepFilter2D, ddepth=-1, borderType=cv2.BORDER_CONSTANT)
        planes = [apply_filter(plane, kernelX=x_kernel, kernelY=y_kernel) for plane in values]
        if len(planes) == 1:
            return np.asarray(planes[0][None])
        columns = np.reshape(planes, (len(planes), -1))
        sums: Array = apply_filter(columns, kernelX=np.ones(1), kernelY=z_kernel)
        return sums.reshape(values.shape)


class _ChannelModel:
    """The local regression of one channel. Its global constants come from the `pilot` sample of cells."""

    def __init__(
        self,
        pilot: Array,
        statistics: PairStatistics,
        line: Line,
        window: _Window,
        parameters: LocalParameters,
    ) -> None:
        self._moments, self._line, self._window, self._parameters = (
            statistics.moments,
            line,
            window,
            parameters,
        )
        self._weight_unit = self._moments.total_weight / self._moments.pixel_count
        self._typical_gain, self.window_r2 = line.a, 0.0
        self._residual_scales: list[float] = []
        cells = self._center_cells(pilot)
        has_data, weights = cells.weights > 0, cells.weights
        if not has_data.any() or not self._moments.has_variance:
            return
        for _ in range(parameters.reweighting_count):
            fit = self._fit_windows(cells, weights)
            self.window_r2 = compute_quantile(fit.r2[has_data], 0.5)
            is_confident = has_data & (fit.r2 > max(self.window_r2, parameters.half_confidence_r2))
            if is_confident.any():
                self._typical_gain = compute_quantile(fit.gains[is_confident], 0.5)
            residuals = fit.compute_residuals(cells)
            scale = compute_quantile(np.abs(residuals[has_data]), 0.5) + 1e-4 * self._moments.std_y
            self._residual_scales.append(parameters.outlier_scale * scale)
            weights = _reweight_cells(cells, residuals, self._residual_scales[-1])

    def fit_coefficients(self, means: Array) -> Array:
        """Return the gains and offsets [2, Z, Y, X] for the three channels of `CellMeans`."""
        cells = self._center_cells(means)
        fit = self._fit_windows(cells, cells.weights)
        for scale in self._residual_scales:
            fit = self._fit_windows(cells, _reweight_cells(cells, fit.compute_residuals(cells), scale))
        offsets = fit.offsets + self._moments.mean_y - fit.gains * self._moments.mean_x
        coverage = self._window.compute_sums(cells.weights)
        local_fraction = coverage / (coverage + self._parameters.min_coverage)
        global_coefficients = np.reshape(self._line, (2, 1, 1, 1))
        deviations = np.stack([fit.gains, offsets]) - global_coefficients
        coefficients: Array = global_coefficients + local_fraction * deviations
        return coefficients

    def _center_cells(self, means: Array) -> _Cells:
        x, y, weights = means
        return _Cells(x - self._moments.mean_x, y - self._moments.mean_y, weights / self._weight_unit)

    def _fit_windows(self, cells: _Cells, weights: Array) -> _WindowFit:
        """Fit `y = gain * x + offset + trend` in the window around each cell."""
        (mean_x, mean_y), (variance_x, covariance, variance_y) = self._remove_trend(cells, weights)
        # The floors exceed the rounding errors of the variances, so a uniform region has an r2 of 0.
        variance_x = np.maximum(variance_x, 0) + (1e-6 * self._moments.std_x or 1) ** 2
        variance_y = np.maximum(variance_y, 0) + (1e-6 * self._moments.std_y or 1) ** 2
        sign = math.copysign(1, self._typical_gain)
        correlations = sign * covariance / np.sqrt(variance_x * variance_y)
        r2 = np.square(correlations.clip(0, 1))
        # A least-squares gain would fall to 0, and erase the image, wherever the two are uncorrelated.
        window_gains = sign * np.sqrt(variance_y / variance_x)
        half_r2 = self._parameters.half_confidence_r2
        window_weights, prior_weights = np.square(r2 / half_r2), np.square((1 - r2) / (1 - half_r2))
        gains = (window_weights * window_gains + prior_weights * self._typical_gain) / (
            window_weights + prior_weights
        )
        return _WindowFit(gains, mean_y - gains * mean_x, r2)

    def _remove_trend(self, cells: _Cells, weights: Array) -> tuple[list[Array], list[Array]]:
        """Fit a plane to x and to y in each window.

        Returns:
            The values of both planes at the center, and the covariances xx, xy and yy of the residuals.
        """
        axes = [axis for axis, length in enumerate(weights.shape) if length > 1]
        compute_sums = self._window.compute_sums
        normalizer = 1 / (compute_sums(weights) + 1e-100)
        # The variables are the coordinates, then x and y. Each is a factor and the axes of its coordinate.
        variables = [(None, (axis,)) for axis in axes] + [(cells.x, ()), (cells.y, ())]
        weighted = [weights if values is None else weights * values for values, _ in variables]
        means = [
            normalizer * compute_sums(values, *powers)
            for values, (_, powers) in zip(weighted, variables, strict=True)
        ]
        covariances = {}
        for row, (_, row_powers) in enumerate(variables):
            for column, (values, powers) in enumerate(variables[row:], row):
                products = weighted[row] if values is None else weighted[row] * values
                sums = compute_sums(products, *row_powers, *powers)
                covariances[row, column] = normalizer * sums - means[row] * means[column]
        for pivot in range(len(axes)):  # Gaussian elimination of the coordinates.
            variance = covariances[pivot, pivot] + self._parameters.trend_penalty
            for row in range(pivot + 1, len(variables)):
                slopes = covariances[pivot, row] / variance
                means[row] -= slopes * means[pivot]
                for column in range(row, len(variables)):
                    covariances[row, column] -= slopes * covariances[pivot, column]
        x, y = len(axes), len(axes) + 1
        return means[x:], [covariances[x, x], covariances[x, y], covariances[y, y]]


def _reweight_cells(cells: _Cells, residuals: Array, scale: float) -> Array:
    """Return weights that never reach 0, so that a window in which every residual is large still fits."""
    penalties = 1 + np.square(residuals / scale)
    weights: Array = cells.weights / np.square(penalties)
    return weights
