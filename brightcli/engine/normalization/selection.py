"""Selection and weighting of the pixels in a fit: validity, masks, intensity ranges and weights.

A pixel is *valid* if it has data in both images and lies inside the mask. It is *usable* if it is also
inside the intensity range and has a positive weight. A mask of None selects every pixel.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, Block, Mask, Source, apply_mask, require_same_shape
from brightcli.engine.normalization.clipping import NO_CLIPPING, ClippingLimits
from brightcli.engine.normalization.moments import Moments, compute_moments
from brightcli.engine.normalization.settings import NormalizeSettings
from brightcli.errors import BrightcliError, InterfaceText, Parameter, ShapeMismatchError, require

# The Python API has no `nodata` parameter: invalid pixels are NaN or masked.
NODATA_TERM = InterfaceText("--nodata", "the NaN or masked values")


class PairedPixels(NamedTuple):
    """Corresponding pixels of one channel, as 1-D arrays of equal length.

    Attributes:
        x: The values in the image.
        y: The values in the reference.
        weights: The float64 weights, or None for equal weights.
        usable: The mask of the usable pixels.
        valid_count: The number of valid pixels before any selection, whatever their weight.
    """

    x: Array
    y: Array
    weights: Array | None
    usable: Mask | None
    valid_count: int

    def select(self, index: Array) -> PairedPixels:
        """Return the pixels at `index`, an integer array or a mask, all marked as usable."""
        weights = None if self.weights is None else self.weights[index]
        return PairedPixels(self.x[index], self.y[index], weights, None, self.valid_count)

    def drop_unusable(self) -> PairedPixels:
        """Return only the usable pixels."""
        return self if self.usable is None else self.select(self.usable)

    def mask_clipped(self, x_limits: ClippingLimits, y_limits: ClippingLimits) -> PairedPixels:
        """Return the same pixels, with those that are clipped in x or y marked as unusable."""
        usable = self.usable
        for values, limits in ((self.x, x_limits), (self.y, y_limits)):
            if limits != NO_CLIPPING:
                usable = intersect_masks(usable, limits.contains(values))
        return self._replace(usable=usable)

    def compute_moments(self, extra_weights: Array | None = None) -> Moments:
        """Return the moments of all pixels, usable or not, with `weights` multiplied by `extra_weights`."""
        if extra_weights is None:
            return compute_moments(self.x, self.y, self.weights)
        if self.weights is None:
            return compute_moments(self.x, self.y, extra_weights.astype(np.float64, copy=False))
        return compute_moments(self.x, self.y, extra_weights * self.weights)


class PairSelector:
    """Extracts `PairedPixels` from the blocks of an image and its reference.

    Attributes:
        sources: The sources to scan: the image, the masked reference and, if given, the weights.
        is_weighted: Whether pixels have unequal weights.

    Raises:
        ShapeMismatchError: See `require_compatible_sources`.
    """

    def __init__(
        self,
        reference: Source,
        image: Source,
        settings: NormalizeSettings,
        mask: Source | None,
        weights: Source | None,
    ) -> None:
        require_compatible_sources(reference, image, mask, weights)
        require(
            weights is None or not settings.weight_by_reference,
            t"{Parameter('weights', 'reference')} cannot be combined with a weight image",
        )
        self.image, self.reference, self.settings = image, reference, settings
        self.sources = [image, apply_mask(reference, mask), *([weights] if weights else [])]
        self.is_weighted = weights is not None or settings.weight_by_reference
        self._weights_name = (weights or reference).name

    def iter_channels(
        self, image: Block, reference: Block, weights: Block | None = None
    ) -> Iterator[PairedPixels]:
        """Yield the pixels of each channel, given one block for each of `sources`."""
        if self.settings.weight_by_reference:
            weights = reference
        for channel in range(len(image.data)):
            x, x_valid = flatten_channel(image, channel)
            y, y_valid = flatten_channel(reference, channel)
            valid = intersect_masks(x_valid, y_valid)
            valid_count = x.size if valid is None else int(np.count_nonzero(valid))
            usable = apply_intensity_range(y, valid, self.settings)
            channel_weights = None
            if weights is not None:
                channel_weights, usable = extract_weights(weights, channel, usable, self._weights_name)
            if usable is not None and usable.all():
                usable = None
            yield PairedPixels(x, y, channel_weights, usable, valid_count)

    def find_usable_pixels(self, *blocks: Block) -> Mask | None:
        """Return a 1-D mask of the pixels that are usable in at least one channel."""
        masks = [pixels.usable for pixels in self.iter_channels(*blocks)]
        partial_masks = [mask for mask in masks if mask is not None]
        return reduce(np.logical_or, partial_masks) if len(partial_masks) == len(masks) else None


def require_compatible_sources(
    reference: Source, image: Source, mask: Source | None = None, weights: Source | None = None
) -> None:
    """Check that `image` can be fitted to `reference` with `mask` and `weights`.

    Raises:
        ShapeMismatchError: The spatial shapes differ, the images differ in channel count, or `weights`
            has neither one channel nor one per image channel.
    """
    require_same_shape(reference, image, mask, weights)
    if image.channel_count != reference.channel_count:
        raise ShapeMismatchError(
            f"the image has {image.channel_count} channel(s) but {reference.name} has "
            f"{reference.channel_count}; channels are fitted pairwise, so convert one of the images",
            image.name,
        )
    if weights and weights.channel_count not in (1, image.channel_count):
        raise ShapeMismatchError(
            f"the weights have {weights.channel_count} channels; expected 1, or one per image channel",
            weights.name,
        )


def flatten_channel(block: Block, channel: int) -> tuple[Array, Mask | None]:
    """Return the values and validity of `channel` as 1-D arrays. A single channel is broadcast."""
    data, valid = block
    return data[channel % len(data)].ravel(), None if valid is None else valid[channel % len(valid)].ravel()


def apply_intensity_range(values: Array, usable: Mask | None, settings: NormalizeSettings) -> Mask | None:
    """Return `usable` without the pixels whose `values` are outside `ignore_below` to `ignore_above`."""
    if settings.ignore_below is not None:
        usable = intersect_masks(usable, values >= settings.ignore_below)
    if settings.ignore_above is not None:
        usable = intersect_masks(usable, values <= settings.ignore_above)
    return usable


def extract_weights(block: Block, channel: int, usable: Mask | None, name: str) -> tuple[Array, Mask]:
    """Return the 1-D float64 weights of `channel`, and `usable` without invalid or zero weights.

    Raises:
        BrightcliError: A usable pixel has a negative weight. `name` is the subject.
    """
    weights, valid = flatten_channel(block, channel)
    usable = intersect_masks(usable, valid)
    is_negative, is_positive = weights < 0, weights > 0
    if usable is not None:
        is_negative &= usable
        is_positive &= usable
    if is_negative.any():
        raise BrightcliError(
            t"weights must not be negative; exclude the negative values with {Parameter('mask')}, "
            t"or with {Parameter('ignore_below', 0)} if the reference provides the weights",
            name,
        )
    return weights.astype(np.float64), is_positive


def intersect_masks(first: Mask | None, second: Mask | None) -> Mask | None:
    """Return the logical AND of two masks, where None selects every pixel."""
    if first is None or second is None:
        return second if first is None else first
    return first & second
