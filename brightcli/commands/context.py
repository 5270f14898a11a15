"""Access to the files of a running job, and its warnings."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

from numpy.typing import DTypeLike

from brightcli import formats
from brightcli.blocks import Source, intersect_masks, remove_roundoff
from brightcli.commands.exclusion import ExclusionRule
from brightcli.commands.grids import GridRelation, replace_shape
from brightcli.commands.input_names import list_input_files, parse_input_name
from brightcli.commands.paths import FileState, check_collisions, get_file_state
from brightcli.commands.roles import (
    MASK_ROLES,
    Input,
    InputKey,
    MemberFile,
    Output,
    OutputKey,
    get_input_role,
)
from brightcli.errors import (
    BrightcliError,
    BrightcliWarning,
    InconclusiveWarning,
    ShapeMismatchError,
    format_command_line_term,
)
from brightcli.formats import Image, ImageWriter, OutputKind
from brightcli.provenance import Provenance
from brightcli.reports.figure_file import FigureFile

MAX_CACHED_IMAGE_COUNT = 4


class FileSettings(NamedTuple):
    """The options for reading and writing files, which all commands have."""

    nodata: float | Literal["none"] | None = None
    axes: str | None = None
    ignore_grid: bool = False
    compress: bool = False


@dataclass(frozen=True, kw_only=True)
class Item:
    """The files of one job.

    Attributes:
        outputs: The final paths.
        shared_inputs: The inputs that other items read too, which a worker keeps open.
    """

    name: str
    inputs: Mapping[InputKey, Path]
    outputs: Mapping[OutputKey, Path]
    file_settings: FileSettings
    shared_inputs: frozenset[InputKey] = frozenset()

    def select_member(self, name: str) -> Item:
        """Return the item that has the files of the member `name` of a joint job, keyed by their roles."""
        inputs: dict[InputKey, Path] = {
            key.role if isinstance(key, MemberFile) else key: path
            for key, path in self.inputs.items()
            if not isinstance(key, MemberFile) or key.member_name == name
        }
        outputs: dict[OutputKey, Path] = {Output.MAIN: self.outputs[MemberFile(Output.MAIN, name)]}
        return replace(self, name=name, inputs=inputs, outputs=outputs)

    def list_input_files(self) -> list[Path]:
        """Return the files that the names in `inputs` refer to."""
        return [path for name in self.inputs.values() for path in list_input_files(name)]


class _OpenRequest(NamedTuple):
    name: Path
    nodata: float | Literal["none", "nan"] | None
    axes: str | None
    as_map: bool
    is_overlay: bool

    def open_image(self) -> Image:
        nodata = float(self.nodata) if self.nodata == "nan" else self.nodata
        return formats.open_image(
            self.name, nodata=nodata, axes=self.axes, as_map=self.as_map, as_overlay=self.is_overlay
        )


class JobContext:
    """Opens the inputs and creates the outputs of `item`. Inputs stay open until `resources` closes.

    Attributes:
        temporary_paths: The path at which each requested output is to be written.
        file_states: The state of each input and sidecar file, by absolute path.
        gate_obstacles: The text of each `InconclusiveWarning`. No gate passes if there is one.
    """

    def __init__(self, item: Item, temporary_paths: Mapping[OutputKey, Path], resources: ExitStack) -> None:
        self.item = item
        self.temporary_paths = temporary_paths
        # Recorded before any file is read, so that the next run detects a modification during this one.
        self.file_states = {os.path.abspath(path): get_file_state(path) for path in item.list_input_files()}
        self.gate_obstacles: list[str] = []
        self._resources = resources
        self._warnings: dict[str, None] = {}
        self._images: dict[InputKey, Image] = {}

    @property
    def warnings(self) -> list[str]:
        """The distinct warnings, in the order in which they were added."""
        return list(self._warnings)

    def add_warnings(
        self, warnings: Iterable[BrightcliWarning | str | None], frame_index: int | None = None
    ) -> None:
        """Record `warnings`, skipping None. Each is prefixed with `frame_index` if that is given."""
        prefix = "" if frame_index is None else f"frame {frame_index}: "
        for warning in filter(None, warnings):
            text = warning if isinstance(warning, str) else warning.format(format_command_line_term)
            if isinstance(warning, InconclusiveWarning) and prefix + text not in self._warnings:
                self.gate_obstacles.append(prefix + text)
            self._warnings[prefix + text] = None

    def open_image(self, key: InputKey) -> Image:
        """Open an intensity image until the job ends, and register it for `check_borders`."""
        self._images[key] = self._open_for_job(key)
        return self._images[key]

    def open_map(self, key: InputKey) -> Image:
        """Open a p-value map until the job ends."""
        return self._open_for_job(key, as_map=True)

    def open_overlay(self, role: Input, grid_image: Image) -> list[Source | None]:
        """Return the result of `open_overlay_frames` as one source, or None, per frame of `grid_image`."""
        frames = self.open_overlay_frames(role, partial(self.relate_grids, grid_image, broadcast=True))
        return repeat_frames(frames or [None], len(grid_image.frames))

    def open_overlay_frames(
        self,
        role: Input,
        relate_grid: Callable[[Image], GridRelation | None],
        *,
        member_name: str | None = None,
        resources: ExitStack | None = None,
    ) -> list[Source] | None:
        """Return the frames of the weights, the training mask or the mask; None if there is no such input.

        The mask is the intersection of all `--mask` and `--exclude` inputs.

        Args:
            role: `Input.WEIGHTS`, `Input.BOOTSTRAP` or `Input.MASK`.
            relate_grid: Called with each file's image, like `relate_grids`. Raises if its grid is unsuitable.
            member_name: Selects the files of this member of a joint job, instead of the common ones.
            resources: Closes the files. By default they stay open until the job ends.
        """
        overlays: list[list[Source]] = []
        for key in self._list_overlay_keys(role, member_name):
            if resources is None:
                image = self._open_for_job(key, is_overlay=True)
            else:
                image = resources.enter_context(self.open_input(key, is_overlay=True))
            relation = relate_grid(image)
            if get_input_role(key) is Input.EXCLUDE:
                rule = ExclusionRule.parse(parse_input_name(self.item.inputs[key]).rule)
                has_alpha = image.validity_source == "alpha"
                frames = [rule.create_mask(frame, has_alpha=has_alpha) for frame in image.frames]
                overlays.append([*map(relation.resample_exclusion, frames)] if relation else frames)
            else:
                frames = [*image.frames] if role is Input.WEIGHTS else [*map(remove_roundoff, image.frames)]
                overlays.append([*map(relation.resample_nearest, frames)] if relation else frames)
        if not overlays:
            return None
        frame_count = max(map(len, overlays))
        if mismatched := [frames for frames in overlays if len(frames) not in (1, frame_count)]:
            raise BrightcliError(
                f"has {len(mismatched[0])} frames, but another mask has {frame_count}", mismatched[0][0].name
            )
        repeated_overlays = [repeat_frames(frames, frame_count) for frames in overlays]
        return [intersect_masks(masks) for masks in zip(*repeated_overlays, strict=True)]

    def open_input(self, key: InputKey, *, as_map: bool = False, is_overlay: bool = False) -> Image:
        """Open an input, which the caller must close. `--nodata` does not apply if `is_overlay`."""
        return self._register_image(self._create_open_request(key, as_map, is_overlay).open_image())

    def require_same_grid(self, first: Image, second: Image, *, broadcast: bool = False) -> None:
        """Raise unless the images have one grid. With `broadcast`, `second` may have a single frame."""
        formats.require_same_grid(
            first, second, ignore_grid=self.item.file_settings.ignore_grid, shared=broadcast
        )

    def relate_grids(
        self, target: Image, source: Image, *, broadcast: bool = False, can_register: bool = False
    ) -> GridRelation | None:
        """Return how to resample `source` onto `target`; None if the files state no difference of grids.

        Args:
            target: The image whose grid is kept.
            source: The image to resample.
            broadcast: Whether `source` may have a single frame for all frames of `target`.
            can_register: Whether the caller registers images of different sizes that have no coordinates.

        Raises:
            BrightcliError: The images are disjoint or cannot be related, or their frame counts differ.
        """
        is_registered = can_register and target.spatial_shape[1:] != source.spatial_shape[1:]
        mapping = None
        if not self.item.file_settings.ignore_grid:
            with suppress(ShapeMismatchError) if is_registered else nullcontext():
                mapping = formats.find_grid_mapping(target, source)
        if is_registered or mapping is not None:
            source = replace_shape(source, target.spatial_shape)
        formats.require_same_grid(target, source, ignore_grid=True, shared=broadcast)
        return None if mapping is None else GridRelation(target.spatial_shape, mapping)

    def check_borders(self) -> None:
        """Warn of untagged fill in the opened images.

        This decodes pixels, so it is called after the task: an invalid header is then rejected first.
        """
        if self._list_overlay_keys(Input.MASK, None):  # the mask already defines the valid region
            return
        for key, image in self._images.items():
            is_shared = key in self.item.shared_inputs
            self.add_warnings(
                [_check_shared_border(image) if is_shared else formats.check_border_fill(image)]
            )

    def check_output(
        self,
        key: OutputKey,
        kind: OutputKind,
        grid_image: Image,
        *,
        dtype: DTypeLike | None = None,
        channel_count: int | None = None,
        frame_count: int | None = None,
    ) -> None:
        """Raise if the output is requested and its format cannot store it. Call before any computation."""
        if path := self.item.outputs.get(key):
            self.add_warnings(
                formats.check_output(
                    path, kind, grid_image, dtype=dtype, channel_count=channel_count, frame_count=frame_count
                )
            )

    def create_output(
        self,
        key: OutputKey,
        kind: OutputKind,
        grid_image: Image,
        *,
        dtype: DTypeLike | None = None,
        channel_count: int | None = None,
        frame_count: int | None = None,
        provenance: Provenance | None = None,
        units_like: Image | None = None,
    ) -> AbstractContextManager[ImageWriter]:
        """Create an output on the grid of `grid_image`. `formats.create_image` describes the options."""
        return formats.create_image(
            self.temporary_paths[key],
            self.item.outputs[key],
            kind,
            grid_image,
            dtype=dtype,
            channel_count=channel_count,
            frame_count=frame_count,
            compress=self.item.file_settings.compress or None,
            provenance=provenance,
            units_like=units_like,
        )

    def get_figure_file(self) -> FigureFile | None:
        """Return the temporary path and the format of the figure, if one is requested."""
        if final_path := self.item.outputs.get(Output.FIGURE):
            return FigureFile(self.temporary_paths[Output.FIGURE], final_path.suffix.lower()[1:])
        return None

    def _open_for_job(self, key: InputKey, *, as_map: bool = False, is_overlay: bool = False) -> Image:
        if key not in self.item.shared_inputs:
            image = self._resources.enter_context(self.open_input(key, as_map=as_map, is_overlay=is_overlay))
            image.prefetch()
            return image
        request = self._create_open_request(key, as_map, is_overlay)
        file_states = tuple(map(get_file_state, list_input_files(request.name)))
        return self._register_image(_open_shared_image(request, file_states))

    def _create_open_request(self, key: InputKey, as_map: bool, is_overlay: bool) -> _OpenRequest:
        name, settings = parse_input_name(self.item.inputs[key]), self.item.file_settings
        if name.rule and get_input_role(key) is not Input.EXCLUDE:
            raise BrightcliError(f"only --exclude takes :{name.rule}", str(self.item.inputs[key]))
        nodata = None if is_overlay else settings.nodata
        # NaN is unequal to itself, so it cannot be part of a cache key.
        return _OpenRequest(
            name.image_name, "nan" if nodata != nodata else nodata, settings.axes, as_map, is_overlay
        )

    def _list_overlay_keys(self, role: Input, member_name: str | None) -> list[InputKey]:
        roles = MASK_ROLES if role is Input.MASK else (role,)
        return [
            key
            for key in self.item.inputs
            if get_input_role(key) in roles
            and (key.member_name if isinstance(key, MemberFile) else None) == member_name
        ]

    def _register_image(self, image: Image) -> Image:
        self.add_warnings(image.warnings)
        if sidecar_paths := image.paths[1:]:
            check_collisions(sidecar_paths, self.item.outputs.values())
            self.file_states.update((os.path.abspath(path), get_file_state(path)) for path in sidecar_paths)
        return image


_check_shared_border = lru_cache(MAX_CACHED_IMAGE_COUNT)(formats.check_border_fill)


@lru_cache(MAX_CACHED_IMAGE_COUNT)
def _open_shared_image(request: _OpenRequest, file_states: tuple[FileState, ...]) -> Image:
    """Open an image once in each worker process, which serves one run, and again if its files change."""
    return request.open_image()


def repeat_frames[Frame](frames: Sequence[Frame], frame_count: int) -> list[Frame]:
    """Return `frames`, which has 1 or `frame_count` entries, as a list of `frame_count` entries."""
    return [*frames] * (frame_count // len(frames))


def select_grid_reference(images: Iterable[Image]) -> Image:
    """Return the first of `images`, which have one grid, with the most georeference and spacing metadata."""
    return max(images, key=lambda image: (image.georeference is not None, image.spacing is not None))
