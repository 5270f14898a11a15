"""The fit of an image to a reference that lies on another grid or is misaligned."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Source
from brightcli.engine.normalization.pair import fit_pair
from brightcli.engine.normalization.result import ImageFit
from brightcli.engine.normalization.settings import NormalizeSettings
from brightcli.engine.registration.alignment import AppliedTransform, align_pair
from brightcli.settings import PairSettings
from brightcli.spatial.resampling import GridMapping, expand_matrix, measure_pixel_sizes
from brightcli.spatial.spacing import Spacing


class RegisteredFit(NamedTuple):
    """The result of `fit_registered_pair`.

    Attributes:
        fit: The fit, which applies to the original image.
        reference: A lazy view of the reference on the grid of the image.
        transform: From the pixels of the reference to those of the image; None if nothing was resampled.
    """

    fit: ImageFit
    reference: Source
    transform: AppliedTransform | None


def fit_registered_pair(
    reference: Source,
    image: Source,
    settings: NormalizeSettings,
    *,
    mask: Source | None = None,
    weights: Source | None = None,
    grid_mapping: GridMapping | None = None,
    spacing: Spacing | None = None,
) -> RegisteredFit:
    """Resample `reference` onto `image`, and call `fit_pair` at the resolution of the coarser of the two.

    `mask`, `weights` and `spacing` belong to `image`, and `grid_mapping` takes its pixels to those of
    `reference`. `settings.local` is in pixels of the coarser image.
    """
    alignment = PairSettings(align=settings.registers_reference, transform=settings.transform)
    pair = align_pair(
        image, reference, alignment, mask=mask, spacing=spacing, grid_mapping=grid_mapping, is_stored=False
    )
    transform = pair.transform
    if transform:
        matrix = np.array(transform.matrix)
        transform = replace(transform, matrix=np.linalg.inv(matrix).tolist())
        if settings.local:
            pixel_size = measure_pixel_sizes(expand_matrix(matrix), image.spatial_shape).max()
            settings = replace(settings, local=settings.local * max(float(pixel_size), 1))
    fit = fit_pair(pair.after, pair.before, settings, mask=mask, weights=weights)
    return RegisteredFit(fit, pair.after, transform)
