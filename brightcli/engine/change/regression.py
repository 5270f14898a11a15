"""The robust ridge regression that fits a `Predictor`."""

import math

import numpy as np

from brightcli.blocks import Array
from brightcli.engine.change.line import Line
from brightcli.engine.change.pair_block import ImageBlock, PairBlock
from brightcli.engine.change.prediction import (
    CURVE_TABLE_SIZE,
    Curve,
    Predictor,
    Refinement,
    compute_field_terms,
    match_channels,
)
from brightcli.engine.change.statistics import (
    compute_mean_square,
    compute_median,
    compute_quantiles,
    compute_robust_weights,
    create_table,
)
from brightcli.engine.change.training import Coordinates, gather_pixels
from brightcli.structures import internal_dataclass


@internal_dataclass
class RegressionParameters:
    """Constants of the regression. Penalties are relative to the total weight of the points.

    Attributes:
        max_iteration_count: Reweighting stops after this many steps...
        tolerance: ...or when no coefficient changes by more than this.
        restricted_iteration_count: For this many steps, points that the line rejected stay rejected.
        weight_floor: A variance that is added for the weights, so that a noise-free curve is followed too.
        knot_count: The knots of the curve lie at this many quantiles, evenly spaced in normal scores...
        max_knot_score: ...up to this magnitude.
        tail_knot_count: Beyond this many knots from each end, the curve has little support...
        tail_uncertainty: ...and its slope is uncertain by this fraction of its difference from the line.
        max_mixed_channel_count: The mix uses at most this many principal components.
        ridge: The penalty on every coefficient.
        noise_ridge: Times the noise variance, the penalty on terms that could fit noise in the predictor.
            Without it, a scene with little structure gets the gain 0, and a change in the predictor is lost.
        misfit_ridge: Times the squared error variance, the penalty on the fields and on the curve. Where
            everything differs, as between seasons, flexible terms would absorb real changes.
        curvature_penalty: Times the error variance, the penalty on differences between adjacent slopes. It
            has a floor, so that a segment with few points continues the slope of its neighbor.
        whitening_ridge: The fraction of the mean error variance that is added to each principal component.
        min_field_contribution: A field is dropped if its variance is below this fraction of the error's.
        min_kernel_contribution: The same for a term of the kernel, as a fraction of the noise variance.
    """

    max_iteration_count: int = 20
    tolerance: float = 0.015
    restricted_iteration_count: int = 2
    weight_floor: float = 0.002
    knot_count: int = 21
    max_knot_score: float = 3.2
    tail_knot_count: int = 3
    tail_uncertainty: float = 0.1
    max_mixed_channel_count: int = 8
    ridge: float = 1e-6
    noise_ridge: float = 0.15
    misfit_ridge: float = 30.0
    curvature_penalty: float = 0.01
    whitening_ridge: float = 0.05
    min_field_contribution: float = 0.005
    min_kernel_contribution: float = 0.012


def fit_predictor(
    pair: PairBlock,
    target_index: int,
    line: Line,
    line_weights: Array,
    neighborhoods: Array,
    variance_floor: float,
    parameters: RegressionParameters,
) -> Predictor:
    """Refine `line` by regressing its residual on features of the source image.

    The features are averaged over each neighborhood after they are built. Smoothing first would distort
    the curve, and without smoothing, noise in the source would leave a copy of the scene in the residual.

    Args:
        pair: The training sample.
        target_index: The index of the predicted image in `pair.images`.
        line: The first approximation, from the source to the target.
        line_weights: Its robust weights [N].
        neighborhoods: The flat indices [K, N] of the pixels around each training point.
        variance_floor: The smallest plausible variance of the residual.
        parameters: The constants.
    """
    source, target = pair.images[1 - target_index], pair.images[target_index]
    targets = gather_pixels(target.values, neighborhoods)
    sources = match_channels(gather_pixels(source.values, neighborhoods), len(targets))
    gains, offsets = (values.astype(np.float32)[:, None, None] for values in line)
    pixel_errors = targets - (gains * sources + offsets)
    errors = pixel_errors.mean(axis=1)
    line_error_variance = compute_median(compute_mean_square(errors))
    noise_variance = compute_median(compute_mean_square(pixel_errors[:, len(neighborhoods) // 2] - errors))

    design = _Design.build(source, pair.coordinates, sources, neighborhoods, line_weights, parameters)
    coefficients = np.zeros(design.features.shape[:2])
    weights = line_weights.astype(np.float32)
    for iteration in range(parameters.max_iteration_count):
        previous = coefficients.copy()
        error_variance = compute_median(compute_mean_square(errors))
        penalty = design.compute_penalty(noise_variance, error_variance, parameters) * weights.sum()
        for channel, features in enumerate(design.features):
            weighted = features * weights
            # Solving for an update corrects the float32 rounding error of the previous step.
            gradient = weighted @ errors[channel] - penalty[channel] @ coefficients[channel]
            update = np.linalg.solve(weighted @ features.T + penalty[channel], gradient)
            coefficients[channel] += update
            errors[channel] -= update.astype(np.float32) @ features
        whitening = _compute_whitening(errors, weights, variance_floor, parameters)
        weights = compute_robust_weights(
            compute_mean_square(whitening @ errors), variance_floor + parameters.weight_floor
        )
        if iteration < parameters.restricted_iteration_count:
            weights *= np.sqrt(line_weights)
        elif np.abs(coefficients - previous).max() < parameters.tolerance:
            break
    error_variance = compute_median(compute_mean_square(errors))
    target_variance = compute_median(compute_mean_square(targets.mean(axis=1)))
    is_outlier = weights[np.argsort(sources.mean(axis=(0, 1)))] < 0.1
    design.drop_negligible_terms(coefficients, noise_variance, error_variance, parameters)
    refinement = design.unpack(
        coefficients, 30 * (noise_variance + error_variance + variance_floor), parameters
    )
    return Predictor(
        target_index,
        line,
        refinement,
        whitening,
        error_variance,
        float(np.mean(is_outlier)),
        min(float(np.sum(part) / max(len(part), 1)) for part in np.array_split(is_outlier, 4)),
        line_error_variance,
        target_variance,
    )


def _compute_whitening(
    errors: Array, weights: Array, variance_floor: float, parameters: RegressionParameters
) -> Array:
    covariance = (errors * weights) @ errors.T / weights.sum()
    variances, axes = np.linalg.eigh(covariance.astype(np.float64))
    ridge = parameters.whitening_ridge * variances.mean() + 2 * variance_floor
    gains = np.sqrt((variances.mean() + ridge) / (variances + ridge))
    return np.asarray((axes * gains) @ axes.T, np.float32)


@internal_dataclass
class _Design:
    """The regressors [C, F, N], centered except for the intercept, and the slice of each group in F."""

    features: Array
    means: Array
    groups: dict[str, slice]
    knots: Array
    components: Array
    gain_loadings: Array

    @classmethod
    def build(
        cls,
        source: ImageBlock,
        coordinates: Coordinates,
        sources: Array,
        neighborhoods: Array,
        weights: Array,
        parameters: RegressionParameters,
    ) -> _Design:
        channel_count, _, point_count = sources.shape
        weights = (weights / weights.sum()).astype(np.float32)

        def average_neighbors(values: Array) -> Array:
            return match_channels(gather_pixels(values, neighborhoods).mean(axis=1), channel_count)

        shape = source.values.shape[1:]
        indices = np.unravel_index(neighborhoods[len(neighborhoods) // 2], shape)
        z, y, x = (np.broadcast_to(axis, shape)[indices] for axis in coordinates)
        fields = np.array(compute_field_terms((z, y, x)))
        fields[-1] *= shape[0] == 1  # In a volume, this term alone would favor one order of the axes.
        means = sources.mean(axis=1)
        all_values = gather_pixels(source.values, neighborhoods)
        all_means = all_values.mean(axis=1)
        components = _find_components(all_means, weights, parameters.max_mixed_channel_count)
        # A color that varies only by noise says nothing about how an object of that color is rendered.
        center = (all_means @ weights)[:, None]
        smoothed_variances, variances = (
            compute_quantiles(np.square(components @ (each - center)), [0.5])[:, 0]
            for each in (all_means, all_values[:, len(neighborhoods) // 2])
        )
        components = components[smoothed_variances > 2 * variances / len(neighborhoods)]
        scores = np.linspace(-parameters.max_knot_score, parameters.max_knot_score, parameters.knot_count)
        fractions = [math.erfc(-score / math.sqrt(2)) / 2 for score in scores]
        knots = compute_quantiles(sources.reshape(channel_count, -1), fractions)
        kernel_terms = [
            average_neighbors(source.compute_kernel_term(index)) if size > 1 else np.zeros_like(means)
            for index, size in enumerate((max(shape), max(shape), *shape))
        ]
        parts = {
            "constant": np.ones((1, point_count), np.float32),
            "curve": np.array([_compute_ramps(*pair) for pair in zip(sources, knots, strict=True)]),
            "mix": components @ all_means,
            "offset": fields,
            "gain": means[:, None] * fields,
            "kernel": np.stack(kernel_terms, axis=1),
        }
        stops = np.cumsum([part.shape[-2] for part in parts.values()]).tolist()
        groups = dict(zip(parts, map(slice, [0, *stops], stops, strict=False), strict=True))
        features = np.empty((channel_count, stops[-1], point_count), np.float32)
        for name, part in parts.items():
            features[:, groups[name]] = part
        feature_means = features @ weights
        feature_means[:, 0] = 0
        features -= feature_means[..., None]
        # The change of the overall gain that a unit coefficient of each feature causes.
        deviations = means - (means @ weights)[:, None]
        covariances = np.einsum("cfn,cn->cf", features, deviations * weights)
        gain_loadings = covariances / ((deviations * deviations) @ weights + 1e-12)[:, None]
        return cls(features, feature_means, groups, knots, components, gain_loadings)

    def compute_penalty(
        self, noise_variance: float, error_variance: float, parameters: RegressionParameters
    ) -> Array:
        """Return the quadratic penalty [C, F, F] on the coefficients."""
        noise_ridge = parameters.noise_ridge * noise_variance
        misfit_ridge = parameters.misfit_ridge * error_variance**2
        ridges = np.full(self.features.shape[:2], parameters.ridge)
        # A segment that spans a gap in the intensities must not take its slope from a few points at one end.
        widths = np.diff(self.knots, prepend=self.knots[:, :1], append=self.knots[:, -1:])
        ridges[:, self.groups["curve"]] *= 1 + np.square(widths)
        for name in ("mix", "kernel"):
            ridges[:, self.groups[name]] += noise_ridge + 100 * parameters.ridge
        for name in ("offset", "gain"):
            ridges[:, self.groups[name]] += misfit_ridge + 100 * parameters.ridge
        ridges[:, self.groups["curve"]] += misfit_ridge / 100
        identity = np.eye(ridges.shape[1])
        differences = np.diff(identity[self.groups["curve"]], axis=0)
        curvature = (
            parameters.curvature_penalty
            * (error_variance + parameters.weight_floor / 2)
            * differences.T
            @ differences
        )
        attenuation = self.gain_loadings[:, :, None] * self.gain_loadings[:, None, :]
        return np.asarray(ridges[..., None] * identity + curvature + 2 * noise_ridge * attenuation)

    def drop_negligible_terms(
        self,
        coefficients: Array,
        noise_variance: float,
        error_variance: float,
        parameters: RegressionParameters,
    ) -> None:
        """Set to 0 the `coefficients` [C, F] of the terms that would cost time and explain almost nothing."""
        kernel = self.groups["kernel"]
        terms = [
            (self.groups[name], parameters.min_field_contribution * error_variance)
            for name in ("offset", "gain")
        ]
        terms += [
            (np.s_[i : i + 1], parameters.min_kernel_contribution * noise_variance)
            for i in range(kernel.start, kernel.stop)
        ]
        for group, min_variance in terms:
            contributions = coefficients[:, None, group].astype(np.float32) @ self.features[:, group]
            if np.mean(np.square(contributions)) < min_variance:
                coefficients[:, group] = 0

    def unpack(
        self, coefficients: Array, max_mix_error: float, parameters: RegressionParameters
    ) -> Refinement:
        """Return the refinement with the fitted `coefficients` [C, F]."""
        groups = {name: coefficients[:, group] for name, group in self.groups.items()}
        constants = coefficients[:, 0] - np.sum(coefficients * self.means, axis=1)
        curves = [
            _create_curve(*each, parameters)
            for each in zip(self.knots, groups["curve"], constants, strict=True)
        ]
        mix = (groups["mix"] @ self.components).astype(np.float32)
        return Refinement(curves, mix, groups["offset"], groups["gain"], groups["kernel"], max_mix_error)


def _find_components(values: Array, weights: Array, max_count: int) -> Array:
    """Return the principal axes [M, C] of the differences between the channels of `values` [C, N]."""
    if len(values) == 1:
        return np.zeros((0, 1), np.float32)
    differences = values - values.mean(axis=0)
    _, axes = np.linalg.eigh((differences * weights) @ differences.T)
    leading = axes.T[-min(max_count, len(values) - 1) :]
    return np.asarray(leading - leading.mean(axis=1, keepdims=True))


def _compute_ramps(values: Array, knots: Array) -> Array:
    """Return the mean over each neighborhood in `values` [K, N] of the ramp of each segment of the curve."""
    weights = np.full(len(values), 1 / len(values), np.float32)
    cumulative = np.array([weights @ values.clip(-np.inf, knot) for knot in (*knots, np.inf)]) - knots[0]
    return np.asarray(np.diff(cumulative, axis=0, prepend=np.float32(0)))


def _create_curve(knots: Array, slopes: Array, intercept: float, parameters: RegressionParameters) -> Curve:
    """Return the curve that is `intercept` at the first of `knots`. `slopes` has one more entry."""
    rises: Array = slopes[1:-1] * np.diff(knots)
    heights = intercept + np.cumulative_sum(rises, include_initial=True)
    table = create_table(np.interp(np.linspace(knots[0], knots[-1], CURVE_TABLE_SIZE), knots, heights))
    count = parameters.tail_knot_count
    tail_slopes = np.abs(np.concatenate([slopes[:count], slopes[-count:]]))
    return Curve(
        float(knots[0]),
        float(knots[-1]),
        table,
        (float(slopes[0]), float(slopes[-1])),
        (float(knots[count]), float(knots[-count - 1])),
        parameters.tail_uncertainty * float(tail_slopes.max()),
    )
