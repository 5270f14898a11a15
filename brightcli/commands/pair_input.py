"""The inputs of `subtract` and `detect`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

from brightcli.blocks import Source
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.commands.context import JobContext, repeat_frames, select_grid_reference
from brightcli.commands.frames import analyze_frames
from brightcli.commands.grids import GridRelation, repeat_as_series, replace_shape
from brightcli.commands.rendered import extend_mask, extend_pair, is_rendered_pair
from brightcli.commands.roles import Input
from brightcli.engine.registration.alignment import AlignedPair, align_pair
from brightcli.errors import InconclusiveWarning
from brightcli.formats import Image, select_compared_frames
from brightcli.settings import PairSettings
from brightcli.spatial.resampling import GridMapping
from brightcli.spatial.spacing import Spacing


class PairFrame(NamedTuple):
    """The sources of one time point. All but `after` are on the grid of the outputs."""

    before: Source
    after: Source
    mask: Source | None
    bootstrap: Source | None


class PairInput(NamedTuple):
    """The opened inputs of a comparison.

    Attributes:
        grid_image: The image whose grid and frame count the outputs take. Its pixels must not be read.
        frames: The sources of each time point, which may have alpha as an additional channel.
        settings: The settings of the alignment.
        grid_mapping: Takes BEFORE's pixels to AFTER's, if their grids differ.
    """

    grid_image: Image
    frames: list[PairFrame]
    settings: PairSettings
    grid_mapping: GridMapping | None = None

    def compare_frames[Result](
        self,
        compare: Callable[[PairFrame], Result],
        skip: Callable[[Result, InconclusiveWarning], Result],
        spacing: Spacing | None,
    ) -> Iterator[tuple[Result, AlignedPair | None]]:
        """Align each frame, and yield it with the result of `compare`. `skip` is as in `analyze_frames`."""

        def align_and_compare(frame: PairFrame) -> tuple[Result, AlignedPair | None]:
            pair = align_pair(
                frame.before,
                frame.after,
                self.settings,
                mask=frame.mask,
                spacing=spacing,
                grid_mapping=self.grid_mapping,
                is_georeferenced=self.grid_image.georeference is not None,
            )
            return compare(frame._replace(before=pair.before, after=pair.after)), pair

        return analyze_frames(
            self.frames, align_and_compare, lambda template, reason: (skip(template[0], reason), None)
        )


def open_pair(context: JobContext, settings: PairSettings) -> PairInput:
    """Open BEFORE, AFTER and the masks.

    A BEFORE of one frame is paired with each time point of AFTER. Rendered images of different sizes are
    extended to cover both, which fails any gate, unless `settings` request their registration.
    """
    before, after = context.open_image(Input.BEFORE), context.open_image(Input.AFTER)
    is_default = settings.align is None and settings.transform is None
    if is_default and context.item.file_settings.ignore_grid:
        settings = replace(settings, align=False)
    is_resized = before.spatial_shape != after.spatial_shape
    if is_resized and (is_default or not settings.is_alignment_enabled) and is_rendered_pair(before, after):
        return PairInput(*_open_resized_pair(context, before, after), replace(settings, align=False))
    if is_default and (before.bayer_pattern or after.bayer_pattern):  # Interpolation would mix the colors.
        settings = replace(settings, align=False)
    grid_image, relation = _relate_pair(context, before, after, settings.is_alignment_enabled)
    masks = context.open_overlay(Input.MASK, grid_image)
    bootstrap_masks = context.open_overlay(Input.BOOTSTRAP, grid_image)
    frames = [
        PairFrame(*sources, mask, bootstrap)
        for sources, mask, bootstrap in zip(_pair_frames(before, after), masks, bootstrap_masks, strict=True)
    ]
    return PairInput(grid_image, frames, settings, relation.mapping if relation else None)


def _relate_pair(
    context: JobContext, before: Image, after: Image, can_register: bool
) -> tuple[Image, GridRelation | None]:
    """Return the image whose grid and frame count the outputs take, and how AFTER lies on that grid."""
    is_repeated = len(before.frames) == 1 < len(after.frames)
    if is_repeated:
        before = repeat_as_series(before, after)
    relation = context.relate_grids(before, after, can_register=can_register)
    if relation or before.spatial_shape != after.spatial_shape:
        return before, relation
    return select_grid_reference([after, before] if is_repeated else [before, after]), None


def _pair_frames(before: Image, after: Image) -> list[tuple[Source, Source]]:
    before_frames, after_frames = select_compared_frames(before, after)
    return list(zip(repeat_frames(before_frames, len(after_frames)), after_frames, strict=True))


def _open_resized_pair(context: JobContext, before: Image, after: Image) -> tuple[Image, list[PairFrame]]:
    spatial_shape = to_shape_zyx(map(max, before.spatial_shape, after.spatial_shape, strict=True))

    extend_grid = partial(replace_shape, spatial_shape=spatial_shape)
    grid_image, _ = _relate_pair(context, extend_grid(before), extend_grid(after), can_register=False)

    def open_masks(role: Input) -> Sequence[Source | None]:
        def check_grid(overlay: Image) -> None:
            fits_one_image = overlay.spatial_shape in (before.spatial_shape, after.spatial_shape)
            context.require_same_grid(
                grid_image, extend_grid(overlay) if fits_one_image else overlay, broadcast=True
            )

        masks = context.open_overlay_frames(role, check_grid)
        extended_masks = [extend_mask(mask, spatial_shape) for mask in masks or ()]
        return repeat_frames(extended_masks, len(after.frames)) if masks else [None] * len(after.frames)

    before_size, after_size = ("{2} x {1}".format(*image.spatial_shape) for image in (before, after))
    message = f"the size changed from {before_size} to {after_size} pixels"
    context.add_warnings(
        [InconclusiveWarning(f"{message}; the area that only one image has counts as changed")]
    )
    frames = zip(
        _pair_frames(before, after), open_masks(Input.MASK), open_masks(Input.BOOTSTRAP), strict=True
    )
    return grid_image, [
        PairFrame(*extend_pair(*sources, spatial_shape), mask, bootstrap)
        for sources, mask, bootstrap in frames
    ]


def describe_pair_settings(
    context: JobContext, settings: PairSettings, *, paper: bool = False
) -> dict[str, object]:
    """Return `settings` for the report, in which `bootstrap` is "auto", "none" or a path."""
    default_bootstrap = "auto" if settings.bootstrap and not paper else "none"
    return asdict(settings) | {"bootstrap": context.item.inputs.get(Input.BOOTSTRAP, default_bootstrap)}
