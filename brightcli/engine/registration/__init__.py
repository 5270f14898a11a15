"""Registration of two images by their content. docs/geometry.md describes the method."""

import numpy as np

from brightcli.blocks import Array, Source
from brightcli.engine.registration.estimation import TransformEstimator
from brightcli.engine.registration.models import Transform
from brightcli.engine.registration.parameters import RegistrationParameters
from brightcli.engine.registration.pyramid import Pyramid
from brightcli.settings import TransformKind
from brightcli.spatial.resampling import expand_matrix, resample_source, transform_points
from brightcli.spatial.spacing import Spacing
from brightcli.structures import internal_dataclass

__all__ = ["Registration", "Shift", "register_images"]

# (z, y, x), in pixels.
type Shift = tuple[float, float, float]


@internal_dataclass
class Registration:
    """The result of `register_images`.

    Attributes:
        after: A lazy view of AFTER on BEFORE's grid, invalid where it has no counterpart; AFTER itself if
            nothing was applied.
        kind: The model that was applied, or None.
        matrix: Takes BEFORE's pixel (x, y, 1) to AFTER's, or (x, y, z, 1) if BEFORE has several planes.
        shift: How far AFTER was moved at the center of BEFORE.
    """

    after: Source
    kind: TransformKind | None
    matrix: Array
    shift: Shift


def register_images(
    before: Source,
    after: Source,
    *,
    max_kind: TransformKind = "perspective",
    mask: Source | None = None,
    spacing: Spacing | None = None,
    parameters: RegistrationParameters | None = None,
) -> Registration:
    """Resample `after` onto `before` with the simplest transform that fits, if that clearly helps.

    Args:
        before: The fixed image.
        after: The moving image. Its shape and channel count may differ. If nothing matches, it is returned
            in its own shape, which the caller must check.
        max_kind: The most general model allowed. Volumes allow at most "rigid".
        mask: The pixels of `before` to register. If they determine no transform, all pixels are used.
        spacing: The pixel size of both images; by default isotropic.
        parameters: The tuning constants.
    """
    parameters = parameters or RegistrationParameters()
    transform = _estimate_transform(before, after, max_kind, mask, spacing, parameters)
    if transform is None and mask is not None:
        transform = _estimate_transform(before, after, max_kind, None, spacing, parameters)
    dimension_count = 3 if before.spatial_shape[0] > 1 else 2
    registered = (
        after if transform is None else resample_source(after, before.spatial_shape, transform.matrix)
    )
    if transform is None or registered is after:
        return Registration(after, None, np.eye(dimension_count + 1), (0.0, 0.0, 0.0))
    center = (np.array([before.spatial_shape[::-1]]) - 1) / 2
    matrix = expand_matrix(transform.matrix)
    x, y, z = (center - transform_points(matrix, center))[0].tolist()
    if len(transform.matrix) == 3:
        z = 0.0
    return Registration(
        registered, transform.kind, matrix if dimension_count == 3 else transform.matrix, (z, y, x)
    )


def _estimate_transform(
    before: Source,
    after: Source,
    max_kind: TransformKind,
    mask: Source | None,
    spacing: Spacing | None,
    parameters: RegistrationParameters,
) -> Transform | None:
    shapes = np.array([before.spatial_shape, after.spatial_shape])
    has_unpaired_planes = shapes[0, 0] != shapes[1, 0] and shapes[:, 0].min() < parameters.min_plane_count
    if has_unpaired_planes or shapes[:, 1:].min() < parameters.min_patch_side:
        return None
    pixel_size = np.array([spacing.x, spacing.y, spacing.z or spacing.x]) if spacing else np.ones(3)
    pyramid = Pyramid(before, after, mask, pixel_size, parameters)
    return TransformEstimator(pyramid, max_kind, parameters).estimate_transform()
