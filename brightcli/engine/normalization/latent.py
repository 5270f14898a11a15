"""The latent image of a joint fit: the inverse-variance weighted mean of the normalized images."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from brightcli.blocks import (
    Array,
    ArraySource,
    Block,
    Box,
    MaterializedSource,
    Source,
    create_finite_block,
    map_blocks,
    scan_blocks,
)
from brightcli.engine.normalization.clipping import ClippingLimits
from brightcli.engine.normalization.joint import JointFit, Opener
from brightcli.engine.normalization.moments import Line
from brightcli.engine.normalization.mosaic import merge_colors, split_colors
from brightcli.engine.normalization.result import ImageFit

# With this relative weight, a clipped value matters only where every image is clipped.
_CLIPPED_WEIGHT = 1e-9


def compute_latent_image(images: Sequence[Opener], joint: JointFit) -> Source:
    """Return the latent image as float32. A pixel is invalid only if it is invalid in every image.

    Args:
        images: The openers that were passed to `fit_joint`. One image is open at a time.
        joint: The result of that call.
    """
    noise = np.where(joint.noise > 0, joint.noise, 1)
    image_weights = np.square(noise.min(axis=0) / noise)
    channel_count, pattern = len(joint.fits[0].channels), joint.fits[0].bayer_pattern
    with images[0]() as first:
        spatial_shape = first.spatial_shape
    zeros = np.broadcast_to(0.0, (2 * channel_count, *spatial_shape))
    previous_totals: Source = ArraySource(zeros, name="the latent image")
    totals = MaterializedSource(previous_totals)
    for open_image, fit, weights, limits in zip(images, joint.fits, image_weights, joint.limits, strict=True):
        with open_image() as image:
            kernel = partial(_accumulate_block, fit, weights, limits)
            updated_totals = map_blocks(
                kernel,
                previous_totals,
                split_colors(image, pattern),
                channel_count=2 * channel_count,
                dtype=np.float64,
            )
            scan_blocks(updated_totals, totals, label="averaging")
        previous_totals = totals
    return merge_colors(map_blocks(_compute_weighted_mean, totals, channel_count=channel_count), pattern)


def _accumulate_block(
    fit: ImageFit,
    channel_weights: Array,
    limits: Sequence[ClippingLimits],
    _: Box,
    totals: Block,
    image: Block,
) -> Block:
    """Return `totals` plus `image`. The first C channels are weighted sums; the last C are weight sums."""
    result = totals.data.copy()
    value_sums, weight_sums = np.split(result, 2)
    for channel, (values, channel_fit) in enumerate(zip(image.fill_invalid(0), fit.channels, strict=True)):
        weight = channel_weights[channel]
        weights = np.where(limits[channel].contains(values), weight, weight * _CLIPPED_WEIGHT)
        if image.valid is not None:
            weights *= image.valid[channel % len(image.valid)]
        value_sums[channel] += weights * Line(channel_fit.a, channel_fit.b).predict(values)
        weight_sums[channel] += weights
    return Block(result)


def _compute_weighted_mean(_: Box, totals: Block) -> Block:
    value_sums, weight_sums = np.split(totals.data, 2)
    with np.errstate(invalid="ignore"):
        return create_finite_block((value_sums / weight_sums).astype(np.float32))
