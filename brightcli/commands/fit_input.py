"""The correspondence between the files of `normalize`: named channels and Bayer patterns."""

import copy
from dataclasses import replace

from brightcli.blocks import Source
from brightcli.blocks.downsampling import select_channels
from brightcli.engine.normalization.bands import match_channels
from brightcli.errors import ShapeMismatchError
from brightcli.formats import Image


def match_reference(reference: Image, image: Image) -> tuple[list[Source], Image]:
    """Return the frames of `reference`, and an image with its units, both in the channel order of `image`."""
    order = match_channels(image.channel_names, reference.channel_names, image.name, reference.name)
    if order is None:
        return [*reference.frames], reference
    band_units = reference.metadata.band_units
    units_like = copy.copy(reference)
    units_like.metadata = replace(
        reference.metadata, band_units={index: band_units.get(band, {}) for index, band in enumerate(order)}
    )
    return [select_channels(frame, order) for frame in reference.frames], units_like


def resolve_bayer_pattern(pattern: str | None, image: Image) -> str | None:
    """Return the pattern that `image` shares with other images, whose pattern so far is `pattern`.

    An image that declares none, such as a stacked reference, is assumed to have the pattern of the others.

    Raises:
        ShapeMismatchError: `image` declares another pattern.
    """
    if pattern and image.bayer_pattern not in (None, pattern):
        raise ShapeMismatchError(
            f"the Bayer pattern is {image.bayer_pattern}, but that of the other image is {pattern}, so "
            "corresponding pixels differ in color",
            image.name,
        )
    return pattern or image.bayer_pattern
