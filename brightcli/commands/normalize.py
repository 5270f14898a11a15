"""The `normalize` command, with one task for each of its modes."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np
from numpy.typing import DTypeLike

from brightcli.blocks import Source, scan_blocks
from brightcli.blocks.downsampling import select_channels
from brightcli.commands.base import Task
from brightcli.commands.context import JobContext, repeat_frames
from brightcli.commands.fit_input import match_reference, resolve_bayer_pattern
from brightcli.commands.fit_output import FitWriter, draw_fit, find_most_changed_fit
from brightcli.commands.grids import GridRelation
from brightcli.commands.joint_input import MemberReader
from brightcli.commands.paths import FileState, get_file_state
from brightcli.commands.roles import Input, InputKey, MemberFile, Output
from brightcli.engine.normalization.frames import fit_frames, split_frames
from brightcli.engine.normalization.registered import fit_registered_pair
from brightcli.engine.normalization.result import ImageFit
from brightcli.engine.normalization.settings import NormalizeSettings, OutputType
from brightcli.errors import Parameter, require
from brightcli.formats import Image, check_border_fill
from brightcli.reports.fits import (
    CoefficientRecord,
    FitResults,
    FitSettingsRecord,
    create_convergence_records,
)
from brightcli.reports.stored_fits import StoredFits

if TYPE_CHECKING:
    from brightcli.engine.normalization.joint import JointFit

_DTYPES_BY_SUFFIX = {".png": ("uint8", "uint16"), ".jpg": ("uint8",), ".jpeg": ("uint8",)}


@dataclass(frozen=True)
class FitTask(Task):
    """Base of the modes of `normalize`. If `dtype` is None, the mode selects the output type."""

    settings: NormalizeSettings
    dtype: OutputType | None
    fail_r2: float | None

    command = "normalize"
    output_kind = "image"
    results_type = FitResults

    @property
    @override
    def required_inputs(self) -> tuple[InputKey, ...]:
        return (Input.IMAGE,)

    @override
    def select_suffix(self, input_path: Path) -> str:
        suffix = super().select_suffix(input_path)
        supported_dtypes = _DTYPES_BY_SUFFIX.get(suffix.lower())
        return ".tif" if self.dtype and supported_dtypes and self.dtype not in supported_dtypes else suffix

    def _describe_settings(self, context: JobContext, fit: ImageFit, dtype: DTypeLike) -> FitSettingsRecord:
        record = FitSettingsRecord.from_settings(self.settings, fit, dtype)
        weights_path = context.item.inputs.get(Input.WEIGHTS)
        return replace(
            record, weights=str(weights_path) if weights_path else record.weights, fail_r2=self.fail_r2
        )

    def _resolve_settings(self, bayer_pattern: str | None) -> NormalizeSettings:
        """Return the settings for images with `bayer_pattern`. The published algorithm fits one line."""
        return replace(self.settings, bayer_pattern=None if self.settings.paper else bayer_pattern)

    def _write_outputs(
        self,
        writer: FitWriter,
        fits: Sequence[ImageFit],
        references: Sequence[Source],
        units_like: Image | None,
    ) -> FitResults:
        """Write the images and the figure. `references` is empty, or has one source for each fit."""
        context, image = writer.context, writer.image
        coefficients = writer.write_images(fits, references, units_like)
        if figure_file := context.get_figure_file():
            frames = image.frames if len(fits) == len(image.frames) else _list_stack_frames(image)
            index = find_most_changed_fit(fits)
            reference = references[index] if references else None
            draw_fit(figure_file, reference, frames[index], fits[index], writer.dtype)
        return FitResults(
            settings=self._describe_settings(context, fits[0], writer.dtype),
            coefficients=coefficients,
            convergence=create_convergence_records(fits),
        )


def _list_stack_frames(image: Image) -> list[Source]:
    """Return the frames that `--per-frame` fits, for all stage positions."""
    return [frame for times in image.split_positions(image.frames) for frame in split_frames(times)]


@dataclass(frozen=True)
class PairTask(FitTask):
    """Fits each frame of an image to a reference."""

    column_aliases: ClassVar = {"before": Input.REFERENCE, "after": Input.IMAGE}

    @property
    @override
    def required_inputs(self) -> tuple[InputKey, ...]:
        return (Input.REFERENCE, Input.IMAGE)

    @override
    def run(self, context: JobContext) -> FitResults:
        reference, image = context.open_image(Input.REFERENCE), context.open_image(Input.IMAGE)
        relation = context.relate_grids(
            image, reference, broadcast=True, can_register=self.settings.registers_reference
        )
        masks, weights = context.open_overlay(Input.MASK, image), context.open_overlay(Input.WEIGHTS, image)
        writer = FitWriter(context, image, self.dtype or reference.dtype)
        writer.check_outputs()
        settings = self._resolve_settings(resolve_bayer_pattern(reference.bayer_pattern, image))
        require(
            not (settings.bayer_pattern and (relation or settings.registers_reference)),
            f"{image.name}: a Bayer mosaic cannot be resampled; omit --align, and specify --ignore-grid "
            "and --method contrast",
        )
        reference_frames, units_like = match_reference(reference, image)
        references = repeat_frames(reference_frames, len(image.frames))
        # `split_frames` adds the frame index to the names that messages use.
        frames = split_frames(image.frames) if len(image.frames) > 1 else image.frames
        registered_fits = [
            fit_registered_pair(
                references[index],
                frame,
                settings,
                mask=masks[index],
                weights=weights[index],
                grid_mapping=relation.mapping if relation else None,
                spacing=image.spacing,
            )
            for index, frame in enumerate(frames)
        ]
        fits, resampled_references, transforms = zip(*registered_fits, strict=True)
        results = self._write_outputs(writer, fits, resampled_references, units_like)
        if len(transforms) == 1:
            results = replace(results, transform=transforms[0])
        elif any(transforms):
            results = replace(results, frame_transforms=[*transforms])
        return results.evaluate_gate()


@dataclass(frozen=True)
class PerFrameTask(FitTask):
    """Fits each frame of a stack to the frame `reference_frame` of its stage position; None selects one."""

    reference_frame: int | None

    @override
    def run(self, context: JobContext) -> FitResults:
        image = context.open_image(Input.IMAGE)
        writer = FitWriter(context, image, self.dtype or image.dtype)
        writer.check_outputs()

        def relate_overlay(overlay: Image) -> GridRelation | None:
            # An overlay of one plane may apply to each plane of a z-stack.
            is_plane = overlay.spatial_shape[0] == 1 < image.spatial_shape[0]
            return None if is_plane else context.relate_grids(image, overlay, broadcast=True)

        stacks: list[Sequence[Source]] = [
            image.frames,
            context.open_overlay_frames(Input.MASK, relate_overlay) or [],
            context.open_overlay_frames(Input.WEIGHTS, relate_overlay) or [],
        ]
        settings = self._resolve_settings(image.bayer_pattern)
        fits: list[ImageFit] = []
        references, reference_frames, blank_frames = [], [], []
        for times, mask, weights in zip(*map(image.split_positions, stacks), strict=True):
            stack = fit_frames(times, self.reference_frame, settings, mask=mask, weights=weights)
            references += [split_frames(times)[stack.reference_frame]] * len(stack.fits)
            reference_frames.append(len(fits) + stack.reference_frame)
            blank_frames += [len(fits) + index for index in stack.blank_frames]
            fits += stack.fits
        results = self._write_outputs(writer, fits, references, image)
        return replace(
            results,
            settings=replace(results.settings, reference_frame=reference_frames[0]),
            reference_frames=reference_frames,
            blank_frames=blank_frames,
        ).evaluate_gate()


@dataclass(frozen=True)
class ApplyTask(FitTask):
    """Applies the coefficients stored in a report."""

    @override
    def run(self, context: JobContext) -> FitResults:
        report_path = context.item.inputs[Input.COEFFICIENTS]
        stored = _read_stored_fits(report_path.absolute(), report_path, get_file_state(report_path))
        image = context.open_image(Input.IMAGE)
        fits = stored.select_fits(context.item.name, image.channel_names, image.bayer_pattern)
        if len(fits) == 1:
            fits *= len(image.frames)
        elif len(fits) != len(image.frames):
            frame_count = len(_list_stack_frames(image))
            require(
                len(fits) == frame_count,
                f"{report_path} has coefficients for {len(fits)} frames but {image.name} has {frame_count}",
            )
        writer = FitWriter(context, image, self.dtype or stored.dtype or image.dtype)
        writer.check_outputs()
        return self._write_outputs(writer, fits, [], None)

    @override
    def _describe_settings(self, context: JobContext, fit: ImageFit, dtype: DTypeLike) -> FitSettingsRecord:
        return FitSettingsRecord.from_settings(None, fit, dtype)


@lru_cache(1)
def _read_stored_fits(absolute_path: Path, path: Path, file_state: FileState) -> StoredFits:
    """Parse a report once in each process, and again if it changes. The other arguments are cache keys."""
    return StoredFits.read(path)


@dataclass(frozen=True)
class JointTask(FitTask):
    """Fits every frame of every file in a set to one latent image."""

    @override
    def run(self, context: JobContext) -> FitResults:
        from brightcli.engine.normalization.joint import fit_joint
        from brightcli.engine.normalization.latent import compute_latent_image

        with closing(MemberReader(context)) as reader:
            frame_keys, dtype, bayer_pattern = self._check_members(context, reader)
            openers = [partial(reader.open_frame, *frame_key) for frame_key in frame_keys]
            mask, weights = reader.open_common_overlay(Input.MASK), reader.open_common_overlay(Input.WEIGHTS)
            joint = fit_joint(openers, self._resolve_settings(bayer_pattern), mask=mask, weights=weights)
            context.add_warnings(joint.warnings)
            latent_users = {Output.LATENT, Output.FIGURE, MemberFile(Output.DIFFERENCE, reader.names[0])}
            latent = (
                compute_latent_image(openers, joint)
                if context.temporary_paths.keys() & latent_users
                else None
            )
            coefficients = _write_members(context, reader, joint, latent, dtype)
            if latent and Output.LATENT in context.temporary_paths:
                with context.create_output(
                    Output.LATENT,
                    "image",
                    reader.first_image,
                    dtype=np.float32,
                    frame_count=1,
                    units_like=reader.first_image,
                ) as writer:
                    scan_blocks(latent, writer.get_frame_consumer(), label="writing the latent image")
            if figure_file := context.get_figure_file():
                index = find_most_changed_fit(joint.fits)
                with openers[index]() as frame:
                    draw_fit(figure_file, latent, frame, joint.fits[index], dtype)
        outlier_names = dict.fromkeys(frame_keys[index][0] for index in joint.outliers)
        return FitResults(
            settings=self._describe_settings(context, joint.fits[0], dtype),
            coefficients=coefficients,
            convergence=create_convergence_records(joint.fits[:1]),
            outliers=[str(context.item.inputs[MemberFile(Input.IMAGE, name)]) for name in outlier_names],
        ).evaluate_gate()

    def _check_members(
        self, context: JobContext, reader: MemberReader
    ) -> tuple[list[tuple[str, int]], DTypeLike, str | None]:
        """Validate all headers and outputs.

        Returns:
            Each frame's member and index, the output type, and the Bayer pattern of the set.
        """
        frame_keys: list[tuple[str, int]] = []
        input_dtypes, bayer_pattern = set(), None
        for name in reader.names:
            image = reader.open_member(name)
            frame_keys += [(name, index) for index in range(len(image.frames))]
            input_dtypes.add(image.dtype)
            bayer_pattern = resolve_bayer_pattern(bayer_pattern, image)
        require(
            len(frame_keys) > 1,
            t"{Parameter('joint')} needs several images, got only {reader.first_image.name}; "
            t"for a series, specify {Parameter('axes', 'TYX')}",
        )
        dtype = self.dtype or np.result_type(*input_dtypes)
        for name in reader.names:
            FitWriter(context, reader.open_member(name), dtype, name).check_outputs()
        context.check_output(Output.LATENT, "image", reader.first_image, dtype=np.float32, frame_count=1)
        return frame_keys, dtype, bayer_pattern


def _write_members(
    context: JobContext, reader: MemberReader, joint: JointFit, latent: Source | None, dtype: DTypeLike
) -> list[CoefficientRecord]:
    """Write each member. `joint` covers the frames of all members, in the channel order of the first."""
    coefficients = []
    start = 0
    for name in reader.names:
        image, order = reader.open_member(name), reader.channel_order
        context.add_warnings([check_border_fill(image)])
        stop = start + len(image.frames)
        fits = [fit.select_channels(order) for fit in joint.fits[start:stop]]
        references = [select_channels(latent, order) if order else latent] * len(fits) if latent else []
        _, units_like = match_reference(reader.first_image, image)
        for record in FitWriter(context, image, dtype, name).write_images(fits, references, units_like):
            channel = order[record.channel] if order else record.channel
            noise = float(joint.noise[start + (record.frame or 0), channel])
            coefficients.append(replace(record, image=name, noise=noise))
        start = stop
    return coefficients
