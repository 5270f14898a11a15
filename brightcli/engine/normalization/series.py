"""Sampling of the same pixels from each image of a series, in memory that is bounded for any length."""

from dataclasses import field
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, ArraySource, Block, Box, Consumer, Mask, Source, apply_mask, scan_blocks
from brightcli.engine.normalization.clipping import (
    NO_CLIPPING,
    ClippingDetector,
    ClippingLimits,
    ClippingParameters,
    find_extrema,
)
from brightcli.engine.normalization.pair_statistics import create_constant_image_error
from brightcli.engine.normalization.selection import (
    NODATA_TERM,
    apply_intensity_range,
    extract_weights,
    flatten_channel,
    intersect_masks,
)
from brightcli.engine.normalization.settings import NormalizeSettings
from brightcli.engine.normalization.subsampling import Subsampler
from brightcli.errors import DegenerateImageError, Parameter
from brightcli.structures import internal_dataclass


@internal_dataclass
class SeriesSamplingParameters:
    """The tuning constants of `SeriesSampler`.

    Attributes:
        total_value_count: The budget for the samples of all images and channels together.
        min_pixel_count: The minimum sample size per image, which takes precedence over the budget.
        max_pixel_count: The maximum sample size per image.
        clipping: The constants of clipping detection.
    """

    total_value_count: int = 1 << 22
    min_pixel_count: int = 1024
    max_pixel_count: int = 1 << 18
    clipping: ClippingParameters = field(default_factory=ClippingParameters)


class ImageSample(NamedTuple):
    """The sample of one image.

    Attributes:
        name: The name of the image.
        values: The values [channel, pixel], which are NaN for unusable or clipped pixels.
        limits: The clipping limits of each channel.
        valid_counts: The estimated number of valid pixels in each channel of the full image.
        usable_counts: The same for usable, unclipped pixels.
    """

    name: str
    values: Array
    limits: tuple[ClippingLimits, ...]
    valid_counts: Array
    usable_counts: Array


class _ChannelSample(NamedTuple):
    values: Array
    valid: Mask
    usable: Mask
    weights: Array


class SeriesSampler:
    """Samples `image_count` images that have the shape of `template`.

    The sampled positions depend only on `mask` and `weights`, because validity differs between images.

    Attributes:
        channel_weights: For each channel, the weights of the sampled pixels. Set by `sample_image`.

    Raises:
        DegenerateImageError: `mask` and `weights` exclude every pixel.
    """

    def __init__(
        self,
        template: Source,
        image_count: int,
        settings: NormalizeSettings,
        mask: Source | None,
        weights: Source | None,
        parameters: SeriesSamplingParameters,
    ) -> None:
        self._settings = settings
        self._detector = ClippingDetector(parameters.clipping, keep_dark_background=not settings.pairs_pixels)
        ones = ArraySource(np.broadcast_to(np.uint8(1), (1, *template.spatial_shape)), name=template.name)
        self._masked_weights = apply_mask(weights or ones, mask)
        counter = _CandidateCounter()
        scan_blocks(self._masked_weights, counter, label="counting pixels")
        self._candidate_count = counter.count
        if not self._candidate_count:
            raise DegenerateImageError(
                "every pixel is excluded from the fit", (mask or self._masked_weights).name
            )
        budget = parameters.total_value_count // (image_count * template.channel_count)
        sample_size = min(parameters.max_pixel_count, max(parameters.min_pixel_count, budget))
        self._fraction = sample_size / self._candidate_count
        self.channel_weights: list[Array] = []

    def sample_image(self, image: Source) -> ImageSample:
        """Scan `image` once and return its sample.

        Raises:
            DegenerateImageError: A channel has no usable pixel, or every channel is constant.
        """
        subsampler = Subsampler(self._fraction, lambda weights, _: _find_candidates(weights))
        scan_blocks([self._masked_weights, image], subsampler, label="sampling")
        weight_block, block = subsampler.concatenate_samples()
        channels = [
            self._extract_channel(block, weight_block, index, image.name)
            for index in range(image.channel_count)
        ]
        self.channel_weights = [channel.weights for channel in channels]
        limits = self._find_limits([channel.values[channel.usable] for channel in channels])
        rows, fractions = [], []
        for (values, valid, usable, _), channel_limits in zip(channels, limits, strict=True):
            usable = usable & channel_limits.contains(values)
            float_values = values.astype(np.result_type(values, np.float32))
            rows.append(np.where(usable, float_values, np.nan))
            fractions.append((valid.mean(), usable.mean()))
        if not any(np.nanmin(row) < np.nanmax(row) for row in rows):
            raise create_constant_image_error(image.name)
        valid_counts, usable_counts = np.rint(np.transpose(fractions) * self._candidate_count).astype(int)
        return ImageSample(image.name, np.array(rows), limits, valid_counts, usable_counts)

    def _extract_channel(self, block: Block, weight_block: Block, channel: int, name: str) -> _ChannelSample:
        values, valid = flatten_channel(block, channel)
        weights, has_weight = extract_weights(weight_block, channel, None, self._masked_weights.name)
        usable = apply_intensity_range(values, intersect_masks(valid, has_weight), self._settings)
        assert valid is not None
        assert usable is not None
        if not usable.any():
            raise DegenerateImageError(
                t"no pixel is usable; check {Parameter('mask')}, {Parameter('weights')} and {NODATA_TERM}",
                name,
            )
        return _ChannelSample(values, valid, usable, Block(weights, has_weight).fill_invalid(0))

    def _find_limits(self, samples: list[Array]) -> tuple[ClippingLimits, ...]:
        """Return the limits of each channel, or no limits if its unclipped values could not be fitted."""
        detected_limits = self._detector.find_limits(samples, [find_extrema(sample) for sample in samples])
        min_count = self._detector.parameters.min_unclipped_count
        limits = []
        for sample, channel_limits in zip(samples, detected_limits, strict=True):
            unclipped = sample[channel_limits.contains(sample)]
            can_fit = len(unclipped) >= min_count and unclipped.min() < unclipped.max()
            limits.append(channel_limits if can_fit else NO_CLIPPING)
        return tuple(limits)


def _find_candidates(weights: Block) -> Mask | None:
    """Return a 1-D mask of the pixels that are valid in any channel of `weights`; None if all are."""
    return None if weights.valid is None else np.logical_or.reduce(weights.valid).ravel()


class _CandidateCounter(Consumer[int]):
    count = 0

    def process_block(self, box: Box, block: Block, /, *others: Block) -> int:
        candidates = _find_candidates(block)
        return box.size if candidates is None else int(np.count_nonzero(candidates))

    def merge_result(self, result: int, /) -> None:
        self.count += result
