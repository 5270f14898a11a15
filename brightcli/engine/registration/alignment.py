"""Brings a pair onto one grid: by the files' coordinates, then by content, with one interpolation."""

from dataclasses import dataclass

import numpy as np

from brightcli.blocks import (
    Array,
    Block,
    Box,
    Consumer,
    Source,
    apply_mask,
    intersect_valid_masks,
    materialize_source,
    require_same_shape,
    scan_blocks,
)
from brightcli.engine.registration import Registration, Shift, register_images
from brightcli.engine.registration.noise import is_noise_free
from brightcli.errors import BrightcliWarning, InconclusiveWarning, Parameter, ShapeMismatchError
from brightcli.settings import PairSettings
from brightcli.spatial.resampling import (
    GridMapping,
    approximate_mapping,
    compose_mapping,
    measure_pixel_sizes,
    reduce_matrix,
    resample_source,
)
from brightcli.spatial.spacing import Spacing
from brightcli.structures import internal_dataclass

# If less of BEFORE has a counterpart, an empty mask is inconclusive.
MIN_COMPARED_FRACTION = 0.9
# BEFORE is blurred if a pixel of AFTER is this many times as long as its own.
MIN_BLURRED_PIXEL_SIZE = 1.2


@dataclass(frozen=True, kw_only=True)
class AppliedTransform:
    """How AFTER was resampled.

    Attributes:
        kind: The model that was fitted to the content, or "grid" if only the files' coordinates were used.
        matrix: Takes BEFORE's pixel (x, y, 1) to AFTER's, or (x, y, z, 1) in a volume. A change of
            projection is represented by its affine approximation.
        regridded: Whether the files' coordinates contributed to `matrix`.
    """

    kind: str
    matrix: list[list[float]]
    regridded: bool


@internal_dataclass
class AlignedPair:
    """The result of `align_pair`.

    Attributes:
        before: BEFORE, at no higher resolution than AFTER.
        after: AFTER on BEFORE's grid.
        requested: The original BEFORE, invalid outside the mask: the pixels that should be compared.
        transform: None if AFTER was not resampled.
        shift: How far registration moved AFTER at the center of BEFORE; None if it was disabled.
        warnings: Those of the registration.
    """

    before: Source
    after: Source
    requested: Source
    transform: AppliedTransform | None = None
    shift: Shift | None = None
    warnings: tuple[BrightcliWarning, ...] = ()

    def measure_compared_fraction(self, compared_count: int) -> float:
        """Return `compared_count` as a fraction of the valid pixels of `requested`."""
        if compared_count == self.requested.pixel_count:
            return 1.0
        counter = _ValidPixelCounter()
        scan_blocks(self.requested, counter, label="counting valid pixels")
        return compared_count / max(counter.count, compared_count, 1)

    def list_warnings(self, compared_fraction: float | None) -> tuple[BrightcliWarning, ...]:
        """Return `warnings`, and one that fails any gate if `compared_fraction` is low."""
        if compared_fraction is None or compared_fraction >= MIN_COMPARED_FRACTION:
            return self.warnings
        message = (
            t"covers only {compared_fraction:.1%} of {self.before.name}, and the rest was not compared; "
            t"if that is expected, select the area with {Parameter('mask')}"
        )
        return (*self.warnings, InconclusiveWarning(message, self.after.name))


def align_pair(
    before: Source,
    after: Source,
    settings: PairSettings,
    *,
    mask: Source | None = None,
    spacing: Spacing | None = None,
    grid_mapping: GridMapping | None = None,
    is_georeferenced: bool = False,
    is_stored: bool = True,
) -> AlignedPair:
    """Return the pair on BEFORE's grid. Images whose pixels already correspond are returned unchanged.

    Args:
        before: The fixed image.
        after: The moving image.
        settings: Whether to register by content, and with which models.
        mask: The pixels of `before` that are to be compared.
        spacing: The pixel size of `before`.
        grid_mapping: Takes BEFORE's pixels to AFTER's, if the files' coordinates say that they differ.
        is_georeferenced: Whether the files have coordinates, which rules out a screenshot.
        is_stored: Whether interpolated images are computed once, for a caller that reads them repeatedly.

    Raises:
        ShapeMismatchError: The shapes differ, and neither coordinates nor content relate the images.
    """
    require_same_shape(before, mask)
    shape, requested = before.spatial_shape, apply_mask(before, mask)
    fixed, moving = before, after
    if grid_mapping is not None:
        fixed, moving = _resample_pair(before, after, grid_mapping, is_stored)
    registration: Registration | None = None
    warnings: tuple[BrightcliWarning, ...] = ()
    if settings.is_alignment_enabled:
        max_kind = settings.transform or "perspective"
        registration = register_images(fixed, moving, max_kind=max_kind, mask=mask, spacing=spacing)
        is_requested = settings.align or settings.transform is not None
        if registration.kind and not (is_requested or is_georeferenced) and is_noise_free(before, after):
            # In a rendered image, a movement is a change. An integer dtype means that pixels were copied.
            if registration.after.dtype == after.dtype and after.spatial_shape == shape:
                return AlignedPair(before=before, after=after, requested=requested)
            message = (
                t"was registered, but it has no noise, so the movement may be the change; "
                t"specify {Parameter('align', True)} if it is not"
            )
            warnings = (InconclusiveWarning(message, after.name),)
    mapping, kind = grid_mapping, "grid"
    if registration and registration.kind:
        kind, mapping = registration.kind, compose_mapping(grid_mapping, registration.matrix)
        fixed, moving = _resample_pair(before, after, mapping, is_stored)
    if moving.spatial_shape != shape and registration:
        sizes = [
            " x ".join(map(str, each.spatial_shape[::-1])).removesuffix(" x 1") for each in (before, after)
        ]
        raise ShapeMismatchError(
            f"shapes differ: {before.name} is {sizes[0]} pixels but {after.name} is {sizes[1]}, "
            "and no transform matches their content; crop or resample one to match the other"
        )
    transform = None
    if mapping is not None and moving is not after:
        matrix = approximate_mapping(mapping, shape, after.spatial_shape)
        if shape[0] == after.spatial_shape[0] == 1:
            matrix = reduce_matrix(matrix)
        transform = AppliedTransform(kind=kind, matrix=matrix.tolist(), regridded=grid_mapping is not None)
    return AlignedPair(
        before=fixed,
        after=moving,
        requested=requested,
        transform=transform,
        shift=registration.shift if registration else None,
        warnings=warnings,
    )


def _match_resolution(target: Source, source: Source, mapping: GridMapping) -> Source:
    """Return a lazy view of `target` with only the detail that `source` resolves; `target` if that is all.

    `mapping` takes the pixels of `target` to those of `source`. Sampling `target` on that grid and
    interpolating back reproduces the aliasing of `source` as well as its blur.
    """
    shape = target.spatial_shape
    matrix: Array = approximate_mapping(mapping, shape, source.spatial_shape)
    if measure_pixel_sizes(matrix, shape).max() < MIN_BLURRED_PIXEL_SIZE:
        return target
    coarse = resample_source(target, source.spatial_shape, np.linalg.inv(matrix))
    return resample_source(coarse, shape, matrix)


def _resample_pair(before: Source, after: Source, mapping: GridMapping, is_stored: bool) -> list[Source]:
    views = _match_resolution(before, after, mapping), resample_source(after, before.spatial_shape, mapping)
    results = []
    for view, original in zip(views, (before, after), strict=True):
        is_interpolated = view is not original and view.dtype.kind == "f"
        results.append(
            materialize_source(view, label="resampling") if is_stored and is_interpolated else view
        )
        results[-1].has_alpha = original.has_alpha
    return results


class _ValidPixelCounter(Consumer[int]):
    count = 0

    def process_block(self, box: Box, block: Block, /, *others: Block) -> int:
        valid = intersect_valid_masks(block)
        return box.size if valid is None else int(np.count_nonzero(valid))

    def merge_result(self, result: int, /) -> None:
        self.count += result
