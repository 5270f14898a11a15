"""The variance of the residual where nothing changed, as a function of the neighborhood."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from brightcli.blocks import Array
from brightcli.engine.change.filters import BlockFilters, filter_gradient
from brightcli.engine.change.pair_block import PairBlock
from brightcli.engine.change.statistics import (
    compute_mean_square,
    compute_median,
    compute_quantiles,
    solve_nonnegative,
)
from brightcli.structures import internal_dataclass

# Computes a covariate when a model needs it. None stands for one that is 0 everywhere.
type Covariate = Callable[[], Array] | None


@internal_dataclass
class VarianceParameters:
    """Constants of the variance model.

    Attributes:
        texture_scales: The sigmas of the windows that measure the energy of the fine and the medium band.
        noise_scale: The sigma of the window that measures the local noise.
        noise_opening_radius: The local noise ignores objects up to this radius.
        max_support_noise: For the support of salient regions, the local noise counts up to this multiple of
            its median, plus twice the shared texture. More is the texture of a new object.
        max_iteration_count: Reweighting stops after this many steps...
        convergence_tolerance: ...or when no variance changes by this fraction.
        max_ratio: A squared residual counts as at most this multiple of its predicted variance.
        min_median_ratio: The variance is lowered until the median of those ratios reaches this value, which
            unchanged pixels always exceed.
        outlier_z_score: Points beyond this z-score in a first fit are left out of the final one.
        smoothed_floor_fraction: The part of the variance floor that smoothing does not remove, because
            rounding errors are equal throughout a uniform area.
        gain_uncertainty: The standard deviation is at least this fraction of the distance of the intensity
            from the median, since gains differ slightly between objects.
        image_variance_tolerance: The relative error that is accepted in the variance of `subtract`, to save
            computing a covariate.
    """

    texture_scales: tuple[float, float] = (2.0, 3.0)
    noise_scale: float = 2.0
    noise_opening_radius: int = 7
    max_support_noise: float = 4.0
    max_iteration_count: int = 6
    convergence_tolerance: float = 0.15
    max_ratio: float = 5.0
    min_median_ratio: float = 0.4
    outlier_z_score: float = 3.5
    smoothed_floor_fraction: float = 0.25
    gain_uncertainty: float = 0.01
    image_variance_tolerance: float = 0.3


class ImageCovariates:
    """The covariates of the variance that both images share. They lie on the reduced grid.

    Each is a minimum over the two images, so a change cannot raise its own variance. `is_inverted` says that
    one image is bright where the other is dark.
    """

    def __init__(self, pair: PairBlock, is_inverted: bool, parameters: VarianceParameters) -> None:
        self._images, self._filters = pair.images, pair.filters
        self._sign = -1 if is_inverted else 1
        self._fine_scale, self._medium_scale = parameters.texture_scales

    def list_covariates(self) -> list[Covariate]:
        """Return three powers of the intensity, two textures, the steps between planes, and the mask edge."""
        filters = self._filters
        return [
            lambda: self._square,
            lambda: self._square * self._square,
            lambda: np.sqrt(self._square),
            lambda: self.fine_texture,
            lambda: self._medium_texture,
            # Thick slices sample the anatomy at different depths, and a mask hides the structure beyond it.
            (lambda: self._step_energy) if filters.geometry.thickest_axes else None,
            None if filters.valid is None else self._compute_invalid_fraction,
        ]

    @cached_property
    def fine_texture(self) -> Array:
        """The local energy of the fine band."""
        return _compute_min_energy(
            (x.compute_fine_band() for x in self._images), self._filters.reduce, self._fine_scale
        )

    @cached_property
    def _medium_texture(self) -> Array:
        bands = (image.reduced_medium_band for image in self._images)
        return _compute_min_energy(bands, self._filters.smooth_reduced, self._medium_scale)

    @cached_property
    def _step_energy(self) -> Array:
        axes = self._filters.geometry.thickest_axes
        steps = (np.concatenate([filter_gradient(x.smoothed, axis) for axis in axes]) for x in self._images)
        return _compute_min_energy(steps, self._filters.reduce, 1)

    @cached_property
    def _square(self) -> Array:
        before, after = (image.reduced for image in self._images)
        square: Array = np.minimum(compute_mean_square(before), compute_mean_square(after))
        if len(before) == len(after):  # Values on opposite sides of the median share no intensity.
            product = np.einsum("c...,c...->...", before, after) * (self._sign / len(before))
            np.minimum(square, product.clip(0, np.inf), out=square)
        return square

    def _compute_invalid_fraction(self) -> Array:
        filters = self._filters
        return np.asarray(1 - filters.reduced.compute_coverage(self._medium_scale / filters.reduction_factor))


def _compute_min_energy(
    arrays: Iterable[Array], smooth: Callable[[Array, float], Array], scale: float
) -> Array:
    return np.asarray(np.minimum(*(smooth(compute_mean_square(each), scale) for each in arrays)))


def compute_local_noise(fine_band: Array, filters: BlockFilters, parameters: VarianceParameters) -> Array:
    """Return on the reduced grid the local energy of a residual's `fine_band`, without small objects."""
    energy, reduced = filters.reduce(compute_mean_square(fine_band), parameters.noise_scale), filters.reduced
    if reduced.valid is not None:  # Invalid pixels must not erode the estimate.
        energy[~reduced.valid] = 1e9
    radius = parameters.noise_opening_radius / filters.reduction_factor
    opened = reduced.dilate(reduced.erode(energy, radius), radius).clip(0, 1e9)
    return filters.smooth_reduced(opened, parameters.noise_scale)


@internal_dataclass
class VarianceModel:
    """A variance as a constant plus a non-negative sum of covariates.

    Attributes:
        constant: The variance where all covariates are 0.
        coefficients: The weight of each covariate.
        minimum: The first percentile of the variance at the training points.
        median: Its median.
    """

    constant: float
    coefficients: tuple[float, ...]
    minimum: float
    median: float

    @classmethod
    def fit(
        cls,
        squares: Array,
        covariates: Array,
        variance_floor: float,
        tolerance: float,
        parameters: VarianceParameters,
    ) -> VarianceModel:
        """Fit the squared residuals `squares` [N] to `covariates` [K, N] by a robust gamma regression.

        The first covariate is the squared intensity. A covariate is replaced by its mean if that changes no
        variance by the fraction `tolerance`.
        """
        design = np.concatenate([np.ones((1, len(squares)), np.float32), covariates])
        maxima = design.max(axis=1)
        rows = np.flatnonzero(maxima > 0)
        design = design[rows] / maxima[rows, None]  # The normal equations must not overflow float32.
        variances = np.full_like(squares, compute_median(squares) + variance_floor)
        for _ in range(parameters.max_iteration_count):
            weighted = design / variances
            ratios = (squares / variances).clip(0, parameters.max_ratio)
            solution = solve_nonnegative(np.vecdot(weighted[:, None], weighted), weighted @ ratios).astype(
                np.float32
            )
            fitted = solution @ design
            # Changed pixels inflate the mean, but hardly the median.
            median_ratio = compute_median((squares + variance_floor / 4) / (fitted + 1e-20))
            factor = min(1, median_ratio / parameters.min_median_ratio)
            solution *= factor
            previous, variances = variances, fitted * factor + variance_floor
            if np.abs(variances / previous - 1).max() < parameters.convergence_tolerance:
                break
        means = design.mean(axis=1)
        variations = solution * (np.abs(design - means[:, None]) / variances).max(axis=1)
        is_negligible = (variations < tolerance) & (rows > 0)
        solution[0] += solution[is_negligible] @ means[is_negligible]
        coefficients = np.zeros(len(maxima))
        coefficients[rows] = solution * ~is_negligible / maxima[rows]
        coefficients[1] = max(coefficients[1], parameters.gain_uncertainty**2)
        constant, *weights = coefficients.tolist()
        return cls(
            constant + variance_floor, tuple(weights), *compute_quantiles(variances, [0.01, 0.5]).tolist()
        )

    def predict(self, covariates: list[Covariate], variance: Array) -> Array:
        """Return `variance` plus the model's variance for `covariates` of the same shape."""
        variance = variance + self.constant
        for coefficient, covariate in zip(self.coefficients, covariates, strict=False):
            if coefficient and covariate:
                variance += coefficient * covariate()
        return variance
