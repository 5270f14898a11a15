"""The fit of a `PairModel` to the training sample of a pair."""

from dataclasses import replace

import numpy as np

from brightcli.blocks import Array, Block
from brightcli.engine.change.line import Line, fit_line, is_edited_copy
from brightcli.engine.change.model import (
    EXACT_VARIANCE,
    FINE_SCALE,
    PIXEL_SCALE,
    SCALES,
    Comparison,
    Direction,
    ModelParameters,
    PairModel,
    Residuals,
    Standardizers,
)
from brightcli.engine.change.pair_block import PairBlock
from brightcli.engine.change.prediction import Predictor
from brightcli.engine.change.regression import fit_predictor
from brightcli.engine.change.standardization import (
    StandardizationParameters,
    Standardizer,
    find_principal_axes,
    has_speckle,
)
from brightcli.engine.change.statistics import compute_mean_square, compute_median
from brightcli.engine.change.training import TrainingSample, gather_pixels
from brightcli.engine.change.variance import (
    VarianceModel,
)


def fit_model(sample: TrainingSample, parameters: ModelParameters) -> Comparison:
    """Fit the model to the sample of a pair, and return the residuals of that sample under it."""
    neighborhoods = sample.find_neighborhoods(sample.points)
    stored = [gather_pixels(block.data, neighborhoods) for block in sample.blocks]
    is_speckled = any(has_speckle(values, parameters.standardization) for values in stored)
    center = len(neighborhoods) // 2
    before, after = (
        Standardizer.fit(
            _select_valid(block, sample), values[:, center], is_speckled, parameters.standardization
        )
        for block, values in zip(sample.blocks, stored, strict=True)
    )
    standardizers = before, after
    pair = PairBlock(sample.blocks, standardizers, sample.coordinates, sample.geometry)
    is_data = None
    if pair.is_filled is not None:  # Smoothing must not blend a fill value with the scene.
        is_data = ~(pair.is_filled & pair.filters.dilate(np.logical_and(*sample.is_constant), 1))
        blocks = [
            Block(x.data, is_data[None] if x.valid is None else x.valid & is_data) for x in sample.blocks
        ]
        pair = PairBlock(blocks, standardizers, sample.coordinates, sample.geometry)
    line, weights = fit_line(pair, sample.points, _compute_floor(standardizers, parameters), parameters.line)
    if identity := _fit_identity(sample, stored, standardizers, line, parameters):
        return identity

    standardizers, line = _rescale_to_common_contrast(standardizers, line, stored, weights, parameters)
    if len(stored[0]) == len(stored[1]) > parameters.standardization.max_channel_count:
        standardizers, line = _fit_projection(standardizers, line, stored, parameters.standardization)
        parameters = replace(parameters, regression=parameters.component_regression)
    pair = PairBlock(sample.blocks, standardizers, sample.coordinates, sample.geometry)
    floor = _compute_floor(standardizers, parameters)
    extreme_points = _find_extreme_points(sample, pair, parameters.extreme_point_fraction)
    neighborhoods = np.concatenate([neighborhoods, sample.find_neighborhoods(extreme_points)], axis=1)
    weights = np.concatenate([weights, np.full(len(extreme_points), 0.05)])
    if is_data is not None and (is_interior := is_data.take(neighborhoods).all(axis=0)).mean() > 0.5:
        neighborhoods, weights = neighborhoods.compress(is_interior, axis=1), weights[is_interior]
    predictors = [
        fit_predictor(pair, index, direction_line, weights, neighborhoods, floor, parameters.regression)
        for index, direction_line in ((1, line), (0, line.invert()))
    ]
    directions = [Direction(each) for each in _select_predictors(predictors, floor, parameters)]
    model = PairModel(sample.geometry, standardizers, predictors[0], directions, floor, False, parameters)
    comparison = Comparison(model, pair)
    points = np.concatenate([sample.points, extreme_points])
    for residuals in comparison.residuals:
        residuals.direction = _fit_variances(residuals, points, pair, model)
    comparison.model = replace(model, directions=[each.direction for each in comparison.residuals])
    return comparison


def _select_predictors(
    predictors: list[Predictor], floor: float, parameters: ModelParameters
) -> list[Predictor]:
    """Return the usable ones of the forward and the backward predictor."""

    def is_much_worse(predictor: Predictor, other: Predictor) -> bool:
        return predictor.error_variance > parameters.max_error_ratio * (other.error_variance + floor)

    blind, sensitive = sorted(predictors, key=lambda predictor: predictor.min_outlier_fraction)
    absorbed_fraction = min(
        sensitive.min_outlier_fraction - 2 * blind.min_outlier_fraction,
        sensitive.outlier_fraction - blind.outlier_fraction,
    )
    is_linear = (
        sensitive.line_error_variance < 3 * sensitive.error_variance + parameters.regression.weight_floor
    )
    if (
        absorbed_fraction > parameters.max_absorbed_fraction
        and is_linear
        and not is_much_worse(sensitive, blind)
    ):
        return [sensitive]
    better, worse = sorted(predictors, key=lambda predictor: predictor.error_variance)
    # A predictor that returns a constant can have a low error too, and sees no change.
    if better.error_variance < parameters.max_unexplained_fraction * better.target_variance and (
        is_much_worse(worse, better)
        or abs(worse.outlier_fraction - better.outlier_fraction) > parameters.max_outlier_excess
    ):
        return [better]
    return predictors


def _select_valid(block: Block, sample: TrainingSample) -> Array:
    return block.data.reshape(len(block.data), -1) if sample.valid is None else block.data[:, sample.valid]


def _compute_floor(standardizers: Standardizers, parameters: ModelParameters) -> float:
    variance = sum(each.quantization_variance for each in standardizers) + parameters.min_relative_error**2
    return variance * standardizers[0].projection_gain ** 2


def _fit_identity(
    sample: TrainingSample,
    stored: list[Array],
    standardizers: Standardizers,
    line: Line,
    parameters: ModelParameters,
) -> Comparison | None:
    """Return the sample's residuals under the identity model, if that is the best model."""
    if len(stored[0]) != len(stored[1]):
        return None
    x, y = (each.standardize(Block(values)) for each, values in zip(standardizers, stored, strict=True))
    errors = y - (line.gain[:, None, None] * x + line.offset[:, None, None])
    error_steps = np.abs(errors).max(axis=(0, 1)) / np.sqrt(12 * _compute_floor(standardizers, parameters))
    after = standardizers[0].standardize(Block(stored[1]))
    has_structure = np.ptp(x, axis=1).any(axis=0) & np.ptp(y, axis=1).any(axis=0)
    step = float(np.max(standardizers[0].step / standardizers[0].contrast))
    if not is_edited_copy(after - x, has_structure, error_steps, step, parameters.line):
        return None
    shared = []
    for own, other, standardizer in zip(stored, stored[::-1], standardizers, strict=True):
        # In a drawing, the extreme value is a color. It is a limit only if it hides a range of values.
        limits = {
            name: limit if len(set(other[own == limit[:, None, None]].tolist())) > 16 else np.nan * limit
            for name, limit in (("minimum", standardizer.minimum), ("maximum", standardizer.maximum))
        }
        shared.append(replace(standardizers[0], **limits))
    ones = np.ones(len(x))
    predictor = Predictor(1, Line(ones, 0 * ones), None, np.eye(len(x), dtype=np.float32))
    directions = [Direction(predictor)]
    standardizers = shared[0], shared[1]
    model = PairModel(sample.geometry, standardizers, predictor, directions, EXACT_VARIANCE, True, parameters)
    return Comparison(model, PairBlock(sample.blocks, standardizers, sample.coordinates, sample.geometry))


def _rescale_to_common_contrast(
    standardizers: Standardizers, line: Line, stored: list[Array], weights: Array, parameters: ModelParameters
) -> tuple[Standardizers, Line]:
    """Rescale to the contrast that both images have: sparse objects count, a cloud in one image does not."""
    inlier_contrasts = [
        standardizer.measure_contrast(values[:, values.shape[1] // 2], weights, parameters.standardization)
        for standardizer, values in zip(standardizers, stored, strict=True)
    ]
    pairs = list(zip(standardizers, inlier_contrasts, strict=True))
    factor = min(np.mean(standardizer.contrast / contrast) for standardizer, contrast in pairs)
    before, after = (replace(standardizer, contrast=factor * contrast) for standardizer, contrast in pairs)
    x_ratio, y_ratio = (standardizer.contrast / (factor * contrast) for standardizer, contrast in pairs)
    if len(x_ratio) != len(y_ratio):
        x_ratio, y_ratio = x_ratio.mean(), y_ratio.mean()
    return (before, after), Line(line.gain * y_ratio / x_ratio, line.offset * y_ratio)


def _fit_projection(
    standardizers: Standardizers, line: Line, stored: list[Array], parameters: StandardizationParameters
) -> tuple[Standardizers, Line]:
    """Make `line` part of the standardization of AFTER, and give both images the same principal axes."""
    before, after = standardizers
    after = replace(
        after, center=after.center + line.offset * after.contrast, contrast=after.contrast * line.gain
    )
    means = [
        x.standardize(Block(values)).mean(axis=1) for x, values in zip((before, after), stored, strict=True)
    ]
    axes = find_principal_axes(np.hstack(means), parameters.component_count)
    ones = np.ones(len(axes) + 1)
    return (replace(before, axes=axes), replace(after, axes=axes)), Line(ones, 0 * ones)


def _find_extreme_points(sample: TrainingSample, pair: PairBlock, fraction: float) -> Array:
    distances = np.minimum(*(compute_mean_square(image.smoothed) for image in pair.images))
    ranked = np.sort(gather_pixels(distances, sample.points))
    is_extreme = sample.informative & (distances > ranked[int((1 - fraction) * len(ranked))])
    if pair.is_filled is not None:
        is_extreme &= ~pair.filters.dilate(pair.is_filled, 1)
    return sample.subsample(is_extreme, sample.point_count // 24)


def _fit_variances(residuals: Residuals, points: Array, pair: PairBlock, model: PairModel) -> Direction:
    parameters, floor = model.parameters.variance, model.variance_floor
    covariates = residuals.list_covariates(lambda: residuals.local_noise)
    zeros = np.zeros(len(points), np.float32)
    design = np.array([pair.gather_reduced(each(), points) if each else zeros for each in covariates])

    def fit_variance(scale: float, design: Array, tolerance: float = 0) -> VarianceModel:
        squares = residuals.get_square(scale).take(points)
        scaled_floor = floor * (parameters.smoothed_floor_fraction if scale else 1)
        return VarianceModel.fit(squares, design, scaled_floor, tolerance, parameters)

    def measure_median(values: Array) -> float:
        return compute_median(values.take(points)) + 0.3 * floor

    first_fit = fit_variance(FINE_SCALE, design)
    variances = first_fit.constant + first_fit.coefficients @ design
    is_kept = residuals.get_square(FINE_SCALE).take(points) <= parameters.outlier_z_score**2 * variances
    points, design = points[is_kept], design.compress(is_kept, axis=1)
    noise_limit = parameters.max_support_noise * compute_median(design[-1])
    limited_noise = pair.gather_reduced(residuals.limit_local_noise(noise_limit), points)
    return Direction(
        residuals.direction.predictor,
        {scale: fit_variance(scale, design) for scale in SCALES},
        fit_variance(PIXEL_SCALE, design[:-1], parameters.image_variance_tolerance),
        fit_variance(FINE_SCALE, np.vstack([design[:-1], limited_noise])),
        noise_limit,
        measure_median(compute_mean_square(residuals.smoothed)),
        measure_median(residuals.get_square(FINE_SCALE)),
    )
