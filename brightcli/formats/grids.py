"""The relation between the pixel grids of two images."""

from functools import partial

import numpy as np

from brightcli.blocks import Array
from brightcli.errors import BrightcliError, ShapeMismatchError
from brightcli.formats.image import Image
from brightcli.spatial.georeference import CoordinateMap, IncomparableCoordinatesError, create_lattice
from brightcli.spatial.spacing import Spacing

MAX_OFFSET_PIXELS = 0.1
# Microscopes round the same calibration differently from one file to the next.
_SPACING_RELATIVE_TOLERANCE = 0.01
_LATTICE_SIDE_LENGTH = 17


def find_grid_mapping(target: Image, source: Image) -> CoordinateMap | None:
    """Return the mapping from the pixel indices of `target` to those of `source`, for `resample_source`.

    The result is None if the pixels correspond one to one: the shapes are equal, and the positions agree
    within `MAX_OFFSET_PIXELS` or one is unknown. Images without a position are related only if they cover the
    same extent with different pixel sizes, or state opposite row orders. Frame counts are not compared.

    Raises:
        ShapeMismatchError: The shapes differ, and the files do not state how the grids are related.
        BrightcliError: The images are disjoint, their coordinates are incomparable, or they are two members
            of one multi-file set.
    """
    _require_distinct_sets(target, source)
    try:
        mapping = _find_coordinate_map(target, source)
    except IncomparableCoordinatesError as error:
        remedy = "; specify --ignore-grid to compare them pixel by pixel"
        has_one_shape = target.spatial_shape == source.spatial_shape
        raise BrightcliError(
            f"grids differ: {target.name} and {source.name} {error}{remedy if has_one_shape else ''}"
        ) from None
    if mapping is None or _measure_offset(mapping, target, source) <= MAX_OFFSET_PIXELS:
        return None
    return partial(_apply_mapping, mapping) if callable(mapping) else mapping


def require_same_grid(a: Image, b: Image, *, ignore_grid: bool = False, shared: bool = False) -> None:
    """Raise an error unless the pixels of `a` and `b` correspond one to one.

    Args:
        a: The first image.
        b: The second image.
        ignore_grid: Whether to compare only the shapes.
        shared: Whether `b` may have one frame that applies to every frame of `a`.

    Raises:
        ShapeMismatchError: The spatial shapes or the frame counts differ.
        BrightcliError: The georeferences or the pixel sizes differ, or the images are two members of one
            multi-file set, which would compare the set with itself.
    """
    _require_distinct_sets(a, b)
    frame_counts_match = len(a.frames) == len(b.frames) or (shared and len(b.frames) == 1)
    if a.spatial_shape != b.spatial_shape or not frame_counts_match:
        raise _create_shape_error(a, b)
    if not ignore_grid and (mapping := find_grid_mapping(a, b)) is not None:
        offset = _measure_offset(mapping, a, b)
        raise BrightcliError(
            f"grids differ: {a.name} and {b.name} are up to {offset:,.2f} pixels apart; "
            f"{_describe_resampling(a, b)}, or specify --ignore-grid"
        )


def _require_distinct_sets(a: Image, b: Image) -> None:
    if a.selector == b.selector and _has_member(a, b) and _has_member(b, a):
        raise BrightcliError(
            f"{a.name} and {b.name} are parts of one multi-file image, and each opens all of it; "
            "select its positions as FILE[0] and FILE[1], or split it with bfconvert"
        )


def _has_member(image: Image, other: Image) -> bool:
    is_set = image.driver.has_file_sets and not image.members
    return is_set and any(path.samefile(other.paths[0]) for path in image.paths[1:])


def _find_coordinate_map(target: Image, source: Image) -> CoordinateMap | None:
    """Return a mapping in a form that `Georeference.find_mapping` describes, or None for the identity."""
    _require_same_axis_coordinates(target, source)
    first, second = target.georeference, source.georeference
    if not (first and second):
        return _find_unlocated_mapping(target, source)
    if type(first) is not type(second):
        raise IncomparableCoordinatesError("have different kinds of world coordinates")
    if len(first.axis_names) == 2 and target.spatial_shape[0] != source.spatial_shape[0]:
        raise _create_shape_error(target, source)
    mapping = first.find_mapping(second)
    # Both directions are sampled, because a small image may lie between the samples of a large one.
    if not (
        _has_overlap(mapping, target, source) or _has_overlap(second.find_mapping(first), source, target)
    ):
        systems = f" ({first.crs} and {second.crs})" if first.crs != second.crs else ""
        raise IncomparableCoordinatesError(f"do not overlap{systems}")
    return mapping


def _require_same_axis_coordinates(target: Image, source: Image) -> None:
    first, second = target.metadata.axis_coordinates, source.metadata.axis_coordinates
    if first and second and first.keys() != second.keys():
        raise IncomparableCoordinatesError(
            f"have different axes ({', '.join(first)} and {', '.join(second)})"
        )
    for name in first.keys() & second.keys():
        values, others = first[name], second[name]
        tolerance = MAX_OFFSET_PIXELS * np.abs(np.diff(values)).min()
        if len(values) != len(others) or not np.allclose(values, others, rtol=0, atol=tolerance):
            ranges = " and ".join(
                f"{len(item)} from {item[0]:.9g} to {item[-1]:.9g}" for item in (values, others)
            )
            raise IncomparableCoordinatesError(f"have different {name} coordinates ({ranges})")


def _find_unlocated_mapping(target: Image, source: Image) -> Array | None:
    scales = np.divide(source.spatial_shape, target.spatial_shape)[::-1]
    has_one_shape = target.spatial_shape == source.spatial_shape
    first, second = target.spacing, source.spacing
    is_located = target.georeference or source.georeference
    if first and second and len(first.xyz) == len(second.xyz) and (has_one_shape or not is_located):
        ratios = np.divide(first.xyz, second.convert_unit(first.unit).xyz)
        if not has_one_shape and np.allclose(ratios, 1, rtol=_SPACING_RELATIVE_TOLERANCE, atol=0):
            raise _create_shape_error(target, source)
        if not np.allclose(ratios, scales[: len(ratios)], rtol=_SPACING_RELATIVE_TOLERANCE, atol=0):
            sizes = f"{_format_spacing(first)} and {_format_spacing(second)}"
            raise IncomparableCoordinatesError(
                f"have pixels of different sizes ({sizes}) and no common origin"
            )
    elif not has_one_shape:
        raise _create_shape_error(target, source)
    matrix = np.diag([*scales, 1])
    matrix[:3, 3] = (scales - 1) / 2
    if {target.metadata.is_bottom_up, source.metadata.is_bottom_up} == {True, False}:
        matrix[1] = [0, -scales[1], 0, source.spatial_shape[1] - 1 - matrix[1, 3]]
    elif has_one_shape:
        return None
    return matrix if scales[2] != 1 else matrix[np.ix_([0, 1, 3], [0, 1, 3])]


def _apply_mapping(mapping: CoordinateMap, points: Array) -> Array:
    """Map `points`, (x, y, z) or (x, y), by an affine matrix or by a function that leaves z unchanged."""
    if callable(mapping):
        return np.column_stack([mapping(points[:, :2]), points[:, 2:]])
    mapped, axis_count = points.copy(), len(mapping) - 1
    mapped[:, :axis_count] = points[:, :axis_count] @ mapping[:-1, :-1].T + mapping[:-1, -1]
    return mapped


def _sample_pixels(image: Image) -> Array:
    """Return (x, y, z) indices that span `image`."""
    return create_lattice(image.spatial_shape[::-1], _LATTICE_SIDE_LENGTH)


def _has_overlap(mapping: CoordinateMap, target: Image, source: Image) -> bool:
    mapped = _apply_mapping(mapping, _sample_pixels(target))
    is_inside = (mapped > -0.5) & (mapped < np.subtract(source.spatial_shape[::-1], 0.5))
    return bool(is_inside.all(axis=1).any())


def _measure_offset(mapping: CoordinateMap, target: Image, source: Image) -> float:
    """Return the maximum displacement in pixels where `mapping` is defined; infinity for unequal shapes."""
    if target.spatial_shape != source.spatial_shape:
        return np.inf
    points = _sample_pixels(target)
    distances = np.linalg.norm(_apply_mapping(mapping, points) - points, axis=1)
    return float(np.fmax.reduce(distances))


def _create_shape_error(a: Image, b: Image) -> ShapeMismatchError:
    if a.spatial_shape[1:] == b.spatial_shape[1:]:
        remedy = "use stacks of equal length, or name their axes with --axes"
    elif bool(a.georeference) != bool(b.georeference):
        remedy = f"{b.name if a.georeference else a.name} has no coordinates, so crop or resample it to match"
    else:
        remedy = _describe_resampling(a, b)
    return ShapeMismatchError(
        f"shapes differ: {a.name} is {_format_shape(a)} but {b.name} is {_format_shape(b)}; {remedy}"
    )


def _describe_resampling(a: Image, b: Image) -> str:
    if a.georeference and b.georeference:
        return f"resample one onto the other's grid ({a.driver.resampling_tool})"
    return "crop or resample one to match the other (vips, ImageMagick, Fiji)"


def _format_shape(image: Image) -> str:
    plane_count, height, width = image.spatial_shape
    text = f"{width} x {height}" + (f" x {plane_count}" if plane_count > 1 else "") + " pixels"
    return text + (f" by {len(image.frames)} time points" if len(image.frames) > 1 else "")


def _format_spacing(spacing: Spacing) -> str:
    return " x ".join(f"{size:g}" for size in spacing.xyz) + f" {spacing.unit}"
