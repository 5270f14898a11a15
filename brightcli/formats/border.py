"""Warnings about fill in an image that declares no nodata value."""

import numpy as np

from brightcli.blocks import Array, Box
from brightcli.formats.image import Image
from brightcli.structures import internal_dataclass


@internal_dataclass
class BorderFillSettings:
    """The tuning constants of `check_border_fill`. Lengths are in pixels.

    Attributes:
        min_side_length: Smaller images are not checked.
        thickness: The extent of a border patch perpendicular to the border.
        max_patch_width: The length of a patch on the top or bottom border.
        max_patch_height: The length of a patch on the left or right border.
        max_interior_width: The length of the rows that are sampled from the interior.
        min_fill_fraction: The fraction of the border that a fill value covers. It covers less than half
            this fraction of the interior.
        max_noise_ratio: The maximum count of pixels one level from the fill value, per fill pixel.
    """

    min_side_length: int = 16
    thickness: int = 4
    max_patch_width: int = 256
    max_patch_height: int = 32
    max_interior_width: int = 1024
    min_fill_fraction: float = 0.2
    max_noise_ratio: float = 0.01


_SETTINGS = BorderFillSettings()


def check_border_fill(image: Image) -> str | None:
    """Return a warning about the fill of `image`, whose pixels have been read, or None.

    It names the values that were excluded as untagged fill, if any. Otherwise it names a value that was read
    as data although it fills a corner and much of the border.

    An image with a nodata value, alpha or a mask is not checked. Only small patches of the first frame's
    central plane are read, so that few strips or tiles are decoded.
    """
    if image.members:
        return next(filter(None, map(check_border_fill, image.members)), None)
    if image.nodata is not None or image.validity_source or image.metadata.is_nodata_overridden:
        return None
    detectors = [frame.fill_detector for frame in image.frames if frame.fill_detector]
    if fill_values := sorted({value for detector in detectors for value in detector.found_values}):
        values = " or ".join(f"{value:g}" for value in fill_values)
        return (
            f"{image.name}: pixels that are {values} in every band are read as nodata; "
            "if they are data, specify --nodata none"
        )
    if min(image.spatial_shape[1:]) < _SETTINGS.min_side_length:
        return None
    horizontal, vertical = _read_border_patches(image)
    top_left, _, top_right, bottom_left, _, bottom_right = horizontal
    corners = top_left[0, 0, 0], top_right[0, 0, -1], bottom_left[0, -1, 0], bottom_right[0, -1, -1]
    for value in dict.fromkeys(corners):
        # Fill spans the full thickness of the border, whereas dark noise has the value only at some pixels.
        fractions = [_compute_fill_fraction(patch, value, normal_axis=1) for patch in horizontal]
        fractions += [_compute_fill_fraction(patch, value, normal_axis=2) for patch in vertical]
        if (
            np.mean(fractions) >= _SETTINGS.min_fill_fraction
            and not _is_noisy_background(horizontal + vertical, value)
            and not _is_common_in_interior(image, value)
        ):
            return (
                f"{image.name}: the border is filled with {value!s} but no nodata value is set; "
                f"if those pixels are not data, specify --nodata {value!s}"
            )
    return None


def _read_patch(image: Image, top: int, left: int, height: int, width: int) -> Array:
    """Return a patch of the central plane, with shape (C, height, width)."""
    plane = image.spatial_shape[0] // 2
    box = Box((plane, top, left), (plane + 1, top + height, left + width))
    return image.frames[0].read(box).data[:, 0]


def _read_border_patches(image: Image) -> tuple[list[Array], list[Array]]:
    """Return patches from the ends and the center of the horizontal borders, and of the vertical ones."""
    _, height, width = image.spatial_shape
    thickness = _SETTINGS.thickness
    patch_height = min(height // 3, _SETTINGS.max_patch_height)
    patch_width = min(width // 3, _SETTINGS.max_patch_width)
    horizontal = [
        _read_patch(image, top, left, thickness, patch_width)
        for top in (0, height - thickness)
        for left in (0, (width - patch_width) // 2, width - patch_width)
    ]
    vertical = [
        _read_patch(image, top, left, patch_height, thickness)
        for top in (0, (height - patch_height) // 2, height - patch_height)
        for left in (0, width - thickness)
    ]
    return horizontal, vertical


def _compute_fill_fraction(patch: Array, value: float, normal_axis: int) -> float:
    is_filled = np.all(patch == value, axis=(0, normal_axis))
    return float(np.mean(is_filled))


def _is_noisy_background(patches: list[Array], value: float) -> bool:
    """Return whether the levels adjacent to `value` occur too, as in a dark background but not in fill."""
    if patches[0].dtype.kind == "f":
        return False
    values = np.concatenate([patch.ravel() for patch in patches])
    distance = np.abs(values - np.float64(value))
    adjacent_count, equal_count = np.count_nonzero(distance == 1), np.count_nonzero(distance == 0)
    return bool(adjacent_count > _SETTINGS.max_noise_ratio * equal_count)


def _is_common_in_interior(image: Image, value: float) -> bool:
    """Return whether `value` also covers part of the interior, as in a drawing or a binarized scan."""
    _, height, width = image.spatial_shape
    row_length = min(width // 2, _SETTINGS.max_interior_width)
    rows = [_read_patch(image, height * eighth // 8, width // 4, 1, row_length) for eighth in (3, 4, 5)]
    fraction = float(np.mean(np.array(rows) == value))
    return fraction >= _SETTINGS.min_fill_fraction / 2
