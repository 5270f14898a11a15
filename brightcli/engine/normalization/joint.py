"""The joint fit of several images to a latent image, without a reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import field
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, Mask, Source
from brightcli.engine.normalization.clipping import ClippingLimits
from brightcli.engine.normalization.factor_analysis import FactorAnalysisParameters, fit_factor_model
from brightcli.engine.normalization.moments import Line, compute_moments
from brightcli.engine.normalization.mosaic import split_colors
from brightcli.engine.normalization.order_statistics import compute_upper_median
from brightcli.engine.normalization.result import (
    MIN_ACCEPTABLE_R2,
    MIN_MEANINGFUL_R2,
    ChannelFit,
    Convergence,
    ImageFit,
)
from brightcli.engine.normalization.selection import require_compatible_sources
from brightcli.engine.normalization.series import ImageSample, SeriesSampler, SeriesSamplingParameters
from brightcli.engine.normalization.settings import JOINT_MODE_TERM, NormalizeSettings
from brightcli.errors import BrightcliWarning, DegenerateImageError, Parameter, PoorFitWarning, require
from brightcli.structures import internal_dataclass

# Images are opened one at a time, so the number of open files does not grow with the series.
type Opener = Callable[[], AbstractContextManager[Source]]


@internal_dataclass
class JointParameters:
    """The tuning constants of the joint fit.

    Attributes:
        outlier_noise_ratio: An image is an outlier if its noise exceeds this multiple of the median noise.
        min_outlier_noise: Its noise must also exceed this fraction of the latent standard deviation.
        min_loading_z_score: A loading within this many standard errors of 0 is not significant.
        min_loading: A lower bound on loadings, which keeps the noise of an unrelated image finite.
        min_overlap_count: Two images overlap if this many sampled pixels are usable in both.
        sampling: The constants of pixel sampling.
        factor_analysis: The constants of the EM algorithm.
    """

    outlier_noise_ratio: float = 3
    min_outlier_noise: float = 0.01
    min_loading_z_score: float = 5
    min_loading: float = 1e-3
    min_overlap_count: int = 8
    sampling: SeriesSamplingParameters = field(default_factory=SeriesSamplingParameters)
    factor_analysis: FactorAnalysisParameters = field(default_factory=FactorAnalysisParameters)


@internal_dataclass
class JointFit:
    """The result of `fit_joint`.

    Attributes:
        fits: The fit of each image to the latent image.
        noise: The noise standard deviations [image, channel], in the units of the latent image.
        limits: The clipping limits of each channel of each image.
        outliers: The indices of the images with unusually high noise.
        warnings: The warnings about the set. The warning about an outlier is in its entry in `fits`.
    """

    fits: tuple[ImageFit, ...]
    noise: Array
    limits: tuple[tuple[ClippingLimits, ...], ...]
    outliers: tuple[int, ...]
    warnings: tuple[BrightcliWarning, ...]


class _JointChannelFit(NamedTuple):
    """One channel of all images. `communalities` are the explained variance fractions of nonconstant ones."""

    fits: list[ChannelFit]
    noise: Array
    is_outlier: Mask
    communalities: Array
    convergence: Convergence


def fit_joint(
    images: Sequence[Opener],
    settings: NormalizeSettings,
    *,
    mask: Source | None = None,
    weights: Source | None = None,
    parameters: JointParameters | None = None,
) -> JointFit:
    """Fit a line for each image and channel, preserving the median brightness and contrast of the set.

    Args:
        images: One opener per image. Each is called once.
        settings: The method, "ols" for factor analysis or "moments", and the pixel selection.
        mask: Only pixels that are nonzero here enter the fit.
        weights: Nonnegative weights, with one channel or one per image channel.
        parameters: The tuning constants.

    Raises:
        ParameterError: There are fewer than two images.
        ShapeMismatchError: The shapes or channel counts are incompatible.
        DegenerateImageError: An image is constant, has no usable pixel or overlaps no other, or the
            images are unrelated.
    """
    require(len(images) > 1, t"{JOINT_MODE_TERM} requires at least two images, got {len(images)}")
    parameters = parameters or JointParameters()
    pattern = settings.bayer_pattern
    with images[0]() as first:
        first = split_colors(first, pattern)
        require_compatible_sources(first, first, mask, weights)
        sampler = SeriesSampler(first, len(images), settings, mask, weights, parameters.sampling)
        samples = [sampler.sample_image(first)]
    for open_image in images[1:]:
        with open_image() as image:
            image = split_colors(image, pattern)
            require_compatible_sources(first, image)
            samples.append(sampler.sample_image(image))
    _require_overlap(samples, parameters.min_overlap_count)
    match_moments = settings.resolved_method == "moments"
    channels = [
        _fit_channel(samples, index, channel_weights, match_moments, parameters)
        for index, channel_weights in enumerate(sampler.channel_weights)
    ]
    if not match_moments and max(_compute_median_communalities(channels)) ** 2 < MIN_MEANINGFUL_R2:
        raise DegenerateImageError(
            t"no gain relates the images, because most are uncorrelated; "
            t"try {Parameter('method', 'moments')} if the content moves"
        )
    is_outlier = np.any([channel.is_outlier for channel in channels], axis=0)
    convergence = max((channel.convergence for channel in channels), key=lambda state: state.iterations)
    fits = tuple(
        ImageFit(
            tuple(channel.fits[index] for channel in channels),
            None if match_moments else convergence,
            (_create_outlier_warning(sample.name, index, channels),) if is_outlier[index] else (),
            bayer_pattern=pattern,
        )
        for index, sample in enumerate(samples)
    )
    return JointFit(
        fits,
        np.transpose([channel.noise for channel in channels]),
        tuple(sample.limits for sample in samples),
        tuple(np.flatnonzero(is_outlier).tolist()),
        () if match_moments else tuple(_iter_set_warnings(channels, convergence)),
    )


def _require_overlap(samples: Sequence[ImageSample], min_count: int) -> None:
    """Raise unless a chain of overlaps links every image to the first, in every channel."""
    for channel in range(len(samples[0].values)):
        unlinked = [(sample.name, ~np.isnan(sample.values[channel])) for sample in samples]
        covered = unlinked.pop(0)[1]
        while unlinked:
            remaining = []
            for name, observed in unlinked:
                if np.count_nonzero(observed & covered) >= min(min_count, len(covered)):
                    covered |= observed
                else:
                    remaining.append((name, observed))
            if len(remaining) == len(unlinked):
                raise DegenerateImageError(
                    f"fewer than {min_count} valid pixels in common with {samples[0].name} or any image that "
                    "overlaps it, so no gain relates them",
                    remaining[0][0],
                )
            unlinked = remaining[::-1]


def _fit_channel(
    samples: Sequence[ImageSample],
    channel: int,
    weights: Array,
    match_moments: bool,
    parameters: JointParameters,
) -> _JointChannelFit:
    values = np.array([sample.values[channel] for sample in samples], np.float64)
    observed, means, stds = _standardize_rows(values, weights)
    varies = stds > 0
    observed[~varies] = 0  # A constant channel carries no information about the latent image.
    model = fit_factor_model(values, observed, weights, parameters.factor_analysis)
    explained_variances = np.square(model.loadings)
    min_explained_sums = parameters.min_loading_z_score**2 * model.noise_variances
    is_significant = explained_variances * observed.sum(axis=1) > min_explained_sums
    # An image that is unrelated to the others would get an infinite gain, so its moments are matched.
    uses_model = is_significant & (not match_moments)
    contrasts = stds * np.where(uses_model, model.loadings, 1)
    brightnesses = means + stds * np.where(uses_model, model.offsets, 0)
    target_contrast = compute_upper_median(np.abs(contrasts[varies])) if varies.any() else 0.0
    target_brightness = compute_upper_median(brightnesses)
    gains = np.divide(target_contrast, contrasts, out=np.ones(len(contrasts)), where=varies)
    offsets = target_brightness - gains * brightnesses

    noise = target_contrast * np.sqrt(model.noise_variances)
    if not match_moments:
        noise /= np.maximum(np.abs(model.loadings), parameters.min_loading)
    noise[~varies] = target_contrast / parameters.min_loading
    max_noise = max(
        parameters.outlier_noise_ratio * float(np.median(noise)),
        parameters.min_outlier_noise * target_contrast,
    )

    latent = target_brightness + target_contrast * model.latent
    fits = [
        _evaluate_line(Line(float(gain), float(offset)), sample, channel, latent, weights)
        for gain, offset, sample in zip(gains, offsets, samples, strict=True)
    ]
    convergence = Convergence(
        iterations=model.iteration_count,
        converged=model.converged,
        sampled_pixels=len(weights),
        trusted_pixels=int(np.count_nonzero(observed.any(axis=0))),
    )
    communalities = explained_variances / (explained_variances + model.noise_variances)
    return _JointChannelFit(fits, noise, noise > max_noise, communalities[varies], convergence)


def _standardize_rows(values: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Standardize each row of `values` in place, replacing NaN with 0.

    Returns:
        A float indicator of the values that were not NaN, and each row's mean and standard deviation.
    """
    observed = np.empty_like(values)
    means, stds = np.empty((2, len(values)))
    for index, row in enumerate(values):
        is_observed = observed[index] = ~np.isnan(row)
        moments = compute_moments(row[is_observed], row[is_observed], weights[is_observed])
        means[index], stds[index] = moments.mean_x, moments.std_x
        row[:] = np.where(is_observed, row - moments.mean_x, 0) / (moments.std_x or 1)
    return observed, means, stds


def _evaluate_line(
    line: Line, sample: ImageSample, channel: int, latent: Array, weights: Array
) -> ChannelFit:
    """Return `line` with its statistics against the sampled `latent` image."""
    values = sample.values[channel]
    is_observed = ~np.isnan(values)
    return ChannelFit.from_moments(
        line,
        compute_moments(values[is_observed], latent[is_observed], weights[is_observed]),
        pixel_count=int(sample.usable_counts[channel]),
        valid_count=int(sample.valid_counts[channel]),
    )


def _create_outlier_warning(name: str, index: int, channels: Sequence[_JointChannelFit]) -> PoorFitWarning:
    ratio = max(
        float(channel.noise[index]) / np.median(channel.noise)
        for channel in channels
        if channel.is_outlier[index]
    )
    return PoorFitWarning(
        f"the image is an outlier: its noise is {ratio:.3g} times the median of the set, "
        "so it has little weight in the latent image",
        name,
    )


def _compute_median_communalities(channels: Sequence[_JointChannelFit]) -> list[float]:
    """Return, for each nonconstant channel, the typical correlation between two of the images."""
    return [float(np.median(channel.communalities)) for channel in channels if channel.communalities.size]


def _iter_set_warnings(
    channels: Sequence[_JointChannelFit], convergence: Convergence
) -> Iterator[PoorFitWarning]:
    r2 = min(_compute_median_communalities(channels))
    alternative = Parameter("method", "moments")
    if r2 < MIN_ACCEPTABLE_R2:
        yield PoorFitWarning(
            t"the images are weakly correlated (median r2 {r2:.2f}), so the joint fit is unreliable; "
            t"try {alternative} if the content moves"
        )
    if not convergence.converged:
        yield PoorFitWarning(
            t"the joint fit did not converge in {convergence.iterations} iterations; try {alternative}"
        )
