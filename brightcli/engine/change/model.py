"""The model of an unchanged pair: a prediction in each direction, and the variance of its residual."""

import math
import weakref
from dataclasses import field
from functools import cached_property, partial, reduce
from itertools import accumulate

import numpy as np

from brightcli.blocks import Array, Block, Box, ShapeZYX
from brightcli.engine.change.filters import FilterGeometry
from brightcli.engine.change.line import LineParameters
from brightcli.engine.change.pair_block import BAND_SCALES, PairBlock
from brightcli.engine.change.prediction import Predictor
from brightcli.engine.change.regression import RegressionParameters
from brightcli.engine.change.standardization import (
    StandardizationParameters,
    Standardizer,
)
from brightcli.engine.change.statistics import compute_mean_square, multiply_channels
from brightcli.engine.change.training import compute_coordinates
from brightcli.engine.change.variance import (
    Covariate,
    ImageCovariates,
    VarianceModel,
    VarianceParameters,
    compute_local_noise,
)
from brightcli.structures import internal_dataclass

type Standardizers = tuple[Standardizer, Standardizer]

# The sigmas at which the residual is tested: single pixels, small objects and faint areas.
PIXEL_SCALE, FINE_SCALE, WIDE_SCALE = SCALES = (0.0, 1.2, 3.0)
# The variance of a pair with no noise. Any difference that float32 resolves is far above it.
EXACT_VARIANCE = 1e-16
_NO_VARIANCE = VarianceModel(EXACT_VARIANCE, (), EXACT_VARIANCE, EXACT_VARIANCE)


@internal_dataclass
class ModelParameters:
    """The constants of all stages of the fit.

    Attributes:
        component_regression: Replaces `regression` for principal components. A minor one can consist of
            noise and a change, which a flexible curve would fit.
        max_error_ratio: A direction is dropped if its error variance is more than this multiple of the
            other's, as when the brightness map is not invertible...
        max_outlier_excess: ...or if it is higher, and the rejected fractions differ by more than this.
        max_unexplained_fraction: Both rules require that the other direction leave at most this fraction of
            its target's variance unexplained.
        max_absorbed_fraction: A direction is also dropped if the other is nearly a line, and at every
            intensity rejects twice as many points plus this fraction. It has fitted a change as brightness.
        min_relative_error: The standard deviation of the residual is at least this fraction of the contrast.
        extreme_point_fraction: The fraction of pixels, farthest from the median in both images, that is
            sampled densely. Rare bright objects such as stars would otherwise be extrapolated.
    """

    standardization: StandardizationParameters = field(default_factory=StandardizationParameters)
    line: LineParameters = field(default_factory=LineParameters)
    regression: RegressionParameters = field(default_factory=RegressionParameters)
    component_regression: RegressionParameters = field(
        default_factory=lambda: RegressionParameters(weight_floor=0, ridge=1e-4)
    )
    variance: VarianceParameters = field(default_factory=VarianceParameters)
    max_error_ratio: float = 6.0
    max_outlier_excess: float = 0.1
    max_unexplained_fraction: float = 0.05
    max_absorbed_fraction: float = 0.04
    min_relative_error: float = 0.002
    extreme_point_fraction: float = 0.005


@internal_dataclass
class Direction:
    """The model of one image given the other.

    Attributes:
        predictor: The prediction.
        variances: The variance of the whitened residual at each of `SCALES`.
        image_variance: The variance of single pixels without the local noise, which a textured change raises.
        support_variance: The variance at `FINE_SCALE` when the local noise is limited to `noise_limit`.
        noise_limit: See `VarianceParameters.max_support_noise`.
        median_square: The median squared residual at `FINE_SCALE`.
        median_whitened_square: The same for the whitened residual.
    """

    predictor: Predictor
    variances: dict[float, VarianceModel] = field(default_factory=lambda: dict.fromkeys(SCALES, _NO_VARIANCE))
    image_variance: VarianceModel = _NO_VARIANCE
    support_variance: VarianceModel = _NO_VARIANCE
    noise_limit: float = 0.0
    median_square: float = EXACT_VARIANCE
    median_whitened_square: float = EXACT_VARIANCE


@internal_dataclass
class PairModel:
    """What BEFORE and AFTER look like, each given the other, where nothing changed.

    Attributes:
        geometry: The geometry of the images.
        standardizers: Those of BEFORE and AFTER.
        forward: The prediction of AFTER from BEFORE.
        directions: The one or two usable directions.
        variance_floor: The variance from quantization and from the finite precision of the fit.
        is_exact: Whether one image is an edited copy of the other, with no noise.
        parameters: The constants.
    """

    geometry: FilterGeometry
    standardizers: Standardizers
    forward: Predictor
    directions: list[Direction]
    variance_floor: float
    is_exact: bool
    parameters: ModelParameters

    @cached_property
    def prediction_halo(self) -> ShapeZYX:
        """The halo of `Residuals.values`."""
        return self.geometry.get_halo(() if self.is_exact else BAND_SCALES)

    @property
    def halo(self) -> ShapeZYX:
        """The halo within which inputs have a noticeable effect on `Residuals.compute_image_variance`."""
        return self.geometry.get_halo((math.hypot(*BAND_SCALES, *self.parameters.variance.texture_scales),))

    def compare(self, boxes: list[Box], blocks: list[Block]) -> Comparison:
        """Return the lazily computed residuals of the `blocks` of BEFORE and AFTER.

        Each block holds the pixels of `boxes`, concatenated along x.
        """
        coordinates = compute_coordinates(boxes, 2, self.geometry.spatial_shape)
        pair = PairBlock(blocks, self.standardizers, coordinates, self.geometry)
        radius = self.prediction_halo[2] // 2
        for column in accumulate(box.shape[2] for box in boxes[:-1]):
            pair.seams.append(slice(column - radius, column + radius))
        return Comparison(self, pair)


class Comparison:
    """The residuals of a block under a model. Everything is computed on first use, and once."""

    def __init__(self, model: PairModel, pair: PairBlock) -> None:
        self.model = model
        self.pair = pair
        self.residuals = [Residuals(self, direction) for direction in model.directions]
        self._squared_z_scores: dict[float, Array] = {}

    def get_squared_z_score(self, scale: float) -> Array:
        """Return the lower of the two directions' squared z-scores at `scale`."""
        if scale not in self._squared_z_scores:
            squares = (each.compute_squared_z_score(scale) for each in self.residuals)
            self._squared_z_scores[scale] = reduce(np.minimum, squares)
        return self._squared_z_scores[scale]

    def release(self) -> None:
        """Free all arrays. The comparison cannot be used afterward."""
        vars(self).clear()

    @cached_property
    def image_covariates(self) -> ImageCovariates:
        """The covariates of the variance that both directions share."""
        is_inverted = bool(self.model.forward.line.gain[0] < 0)
        return ImageCovariates(self.pair, is_inverted, self.model.parameters.variance)

    @cached_property
    def forward_residual(self) -> Array:
        """AFTER minus its prediction [C, Z, Y, X], standardized."""
        return self.model.forward.compute_residual(self.pair)

    @cached_property
    def channel_residual(self) -> Array:
        """`forward_residual` in the channels of AFTER. Beyond the projection, the prediction is the line."""
        standardizer, (before, after) = self.model.standardizers[1], self.pair.images
        if standardizer.axes is None:
            return self.forward_residual
        correction = (self.forward_residual - (after.values - before.values))[
            :-1
        ] / standardizer.projection_gain
        return np.asarray(
            after.channels - before.channels + multiply_channels(standardizer.axes.T, correction)
        )

    @cached_property
    def difference(self) -> Array:
        """AFTER minus its prediction [C, Z, Y, X], in the units of AFTER."""
        return self.model.standardizers[1].restore_difference(
            self.pair.images[1].channels, self.channel_residual
        )


class Residuals:
    """The residual of a block in one direction, with its squared amplitude and variance at each scale."""

    def __init__(self, comparison: Comparison, direction: Direction) -> None:
        self.direction = direction
        # A reference cycle would keep the arrays of every block until the next garbage collection.
        self._comparison: Comparison = weakref.proxy(comparison)
        self._pair = comparison.pair
        self._filters = comparison.pair.filters
        self._squares: dict[float, Array] = {}
        self._variances: dict[float, Array] = {}

    @cached_property
    def values(self) -> Array:
        """The target minus its prediction [C, Z, Y, X]."""
        predictor = self.direction.predictor
        is_forward = predictor.target_index == 1
        return (
            self._comparison.forward_residual
            if is_forward
            else predictor.compute_residual(self._comparison.pair)
        )

    @cached_property
    def whitened(self) -> Array:
        """`values` with uncorrelated channels."""
        return self.direction.predictor.whiten(self.values)

    @cached_property
    def smoothed(self) -> Array:
        """`values` at `FINE_SCALE`."""
        return self._filters.smooth(self.values, FINE_SCALE)

    @cached_property
    def _smoothed_whitened(self) -> Array:
        return self.direction.predictor.whiten(self.smoothed)

    @cached_property
    def local_noise(self) -> Array:
        """The covariate of the variance that the residual itself provides, on the reduced grid."""
        fine_band = self.whitened - self._smoothed_whitened
        return compute_local_noise(fine_band, self._filters, self._comparison.model.parameters.variance)

    def limit_local_noise(self, limit: float) -> Array:
        """Return `local_noise`, but at most `limit` plus twice the shared texture."""
        return np.asarray(
            np.minimum(self.local_noise, 2 * self._comparison.image_covariates.fine_texture + limit)
        )

    def list_covariates(self, noise: Covariate) -> list[Covariate]:
        """Return the covariates of the images, followed by `noise`."""
        return [*self._comparison.image_covariates.list_covariates(), noise]

    @cached_property
    def _extrapolation_variance(self) -> Array:
        return self.direction.predictor.compute_extrapolation_variance(self._pair)

    def _predict_variance(self, variance: VarianceModel, noise: Covariate) -> Array:
        return self._filters.expand(
            variance.predict(self.list_covariates(noise), self._extrapolation_variance)
        )

    def get_square(self, scale: float) -> Array:
        """Return the mean square over the channels of the whitened residual at `scale`, [Z, Y, X]."""
        if scale not in self._squares:
            self._squares[scale] = compute_mean_square(
                self._smoothed_whitened if scale == FINE_SCALE else self._filters.smooth(self.whitened, scale)
            )
        return self._squares[scale]

    def get_variance(self, scale: float) -> Array:
        """Return the expected value of `get_square(scale)` where nothing changed."""
        if scale not in self._variances:
            variance = self._predict_variance(self.direction.variances[scale], lambda: self.local_noise)
            if scale:
                self._filters.apply_inflation(variance, scale)
            self._variances[scale] = variance
        return self._variances[scale]

    def compute_squared_z_score(self, scale: float) -> Array:
        """Return `get_square(scale)` over its variance."""
        return np.asarray(self.get_square(scale) / self.get_variance(scale))

    def compute_image_variance(self) -> Array:
        """Return the variance of single pixels, given only the covariates from the images."""
        return self._predict_variance(self.direction.image_variance, None)

    def compute_squared_support(self) -> Array:
        """Return the squared z-score at `FINE_SCALE` that the texture of a new object cannot lower."""
        noise = partial(self.limit_local_noise, self.direction.noise_limit)
        variance = self._predict_variance(self.direction.support_variance, noise)
        return np.asarray(self.get_square(FINE_SCALE) / variance)
