"""The fit of each frame of a stack to a reference frame."""

from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Box, Mask, Source, crop_source
from brightcli.engine.normalization.contrast import Contrast, ContrastParameters, measure_contrasts
from brightcli.engine.normalization.mosaic import split_colors
from brightcli.engine.normalization.pair import fit_pair
from brightcli.engine.normalization.result import IDENTITY_FIT, ImageFit
from brightcli.engine.normalization.selection import PairSelector
from brightcli.engine.normalization.settings import NormalizeSettings
from brightcli.errors import (
    BrightcliError,
    DegenerateImageError,
    InterfaceText,
    Parameter,
    ParameterError,
    PoorFitWarning,
    ShapeMismatchError,
)
from brightcli.structures import internal_dataclass


@internal_dataclass
class FrameParameters:
    """The tuning constants that select the reference frame and identify blank frames.

    Attributes:
        high_contrast_quantile: The contrast of the stack is this quantile of those of its frames, so that
            neither a flash nor many dark frames determine it.
        min_reference_contrast: The reference is the first frame with this fraction of that contrast.
        max_blank_contrast: A frame with a smaller fraction is blank if it is also mostly noise. Its signal
            is then the fixed pattern of the sensor.
        max_blank_signal_fraction: A frame is mostly noise if the standard deviation of its signal is less
            than this fraction of the total.
        contrast: The constants of contrast measurement.
    """

    high_contrast_quantile: float = 0.8
    min_reference_contrast: float = 0.3
    max_blank_contrast: float = 0.02
    max_blank_signal_fraction: float = 0.7
    contrast: ContrastParameters = field(default_factory=ContrastParameters)


class StackFit(NamedTuple):
    """The fit of each frame, the index of the reference frame, and the indices of the blank frames."""

    fits: list[ImageFit]
    reference_frame: int
    blank_frames: tuple[int, ...]


def split_frames(times: Sequence[Source]) -> list[Source]:
    """Return the frames of a stack with the time points `times`, each named "NAME, frame INDEX".

    If there is only one time point, the frames are its z planes, because files often label time as depth.
    """
    if len(times) > 1:
        regions = [(source, Box.from_shape(source.spatial_shape)) for source in times]
    else:
        _, row_count, column_count = shape = times[0].spatial_shape
        regions = [(times[0], plane) for plane in Box.from_shape(shape).split((1, row_count, column_count))]
    return [
        crop_source(source, box, f"{source.name}, frame {index}")
        for index, (source, box) in enumerate(regions)
    ]


def fit_frames(
    times: Sequence[Source],
    reference_frame: int | None,
    settings: NormalizeSettings,
    *,
    mask: Sequence[Source] | None = None,
    weights: Sequence[Source] | None = None,
) -> StackFit:
    """Fit each of `split_frames(times)` to one of them, as `fit_pair` does.

    A blank frame or channel gets a gain of 1, an offset of 0 and a warning, unless `settings.paper` is set.

    Args:
        times: The time points of the stack.
        reference_frame: The index of the frame to match. By default it is the first with adequate contrast,
            or 0 under `settings.paper`.
        settings: The method and the pixel selection.
        mask: A stack with one frame for each frame of `times`, or a single frame for all.
        weights: Likewise.

    Raises:
        BrightcliError: The stack has only one frame, or `fit_pair` rejects a frame that is not blank.
        DegenerateImageError: The reference frame is blank, or all other frames are.
        ParameterError: `reference_frame` is out of range.
        ShapeMismatchError: `mask` or `weights` has another frame count.
    """
    parameters = FrameParameters()
    frames = split_frames(times)
    frame_count, name = len(frames), times[0].name
    if frame_count < 2:
        remedy = InterfaceText(
            "--per-frame requires a stack; check --axes, or for one file per frame run "
            "`brightcli normalize FIRST DIRECTORY --method contrast`",
            "at least two are required",
        )
        raise BrightcliError(t"the image has only one frame, but {remedy}", name)
    if reference_frame is not None and not 0 <= reference_frame < frame_count:
        raise ParameterError(
            t"{Parameter('reference_frame')} must be between 0 and {frame_count - 1}, got {reference_frame}",
            name,
        )

    def broadcast_to_frames(stack: Sequence[Source] | None) -> Sequence[Source | None]:
        if not stack:
            return [None] * frame_count
        if len(stack) == 1 and stack[0].spatial_shape == frames[0].spatial_shape:
            return [stack[0]] * frame_count
        stack_frames = split_frames(stack)
        if len(stack_frames) != frame_count:
            raise ShapeMismatchError(
                f"the stack has {len(stack_frames)} frames but {name} has {frame_count}", stack[0].name
            )
        return stack_frames

    frame_masks, frame_weights = broadcast_to_frames(mask), broadcast_to_frames(weights)
    colors = [split_colors(frame, settings.bayer_pattern) for frame in frames]
    is_blank = np.zeros((frame_count, colors[0].channel_count), bool)
    if settings.paper:
        reference_frame = reference_frame or 0
    else:
        contrasts = [
            measure_contrasts(PairSelector(frame, frame, NormalizeSettings(), *overlays), parameters.contrast)
            for frame, *overlays in zip(colors, frame_masks, frame_weights, strict=True)
        ]
        is_blank, best_frame = _classify_frames(contrasts, parameters)
        reference_frame = best_frame if reference_frame is None else reference_frame
    blank_frames = tuple(np.flatnonzero(is_blank.all(axis=1)).tolist())
    if len(blank_frames) >= frame_count - 1:
        raise DegenerateImageError(
            f"{len(blank_frames)} of {frame_count} frames are constant, invalid or only noise, "
            "so there is nothing to match",
            name,
        )
    if reference_frame in blank_frames:
        raise DegenerateImageError(
            t"the reference frame is blank; omit {Parameter('reference_frame')} to select a usable one",
            frames[reference_frame].name,
        )
    is_blank |= is_blank[reference_frame]
    blank_fit = ImageFit((IDENTITY_FIT,) * is_blank.shape[1], bayer_pattern=settings.bayer_pattern)
    fits = [
        blank_fit
        if is_blank[index].all()
        else fit_pair(
            frames[reference_frame],
            frame,
            settings,
            mask=frame_masks[index],
            weights=frame_weights[index],
            blank_channels=np.flatnonzero(is_blank[index]).tolist(),
        )
        for index, frame in enumerate(frames)
    ]
    warnings = (*fits[0].warnings, *_iter_blank_warnings(is_blank, name))
    return StackFit([replace(fits[0], warnings=warnings), *fits[1:]], reference_frame, blank_frames)


def _classify_frames(
    contrasts: Sequence[Sequence[Contrast]], parameters: FrameParameters
) -> tuple[Mask, int]:
    """Return the mask [frame, channel] of blank channels, and the index of the default reference frame."""
    _, stds, total_stds, is_distinct = np.moveaxis(np.array(contrasts, np.float64), -1, 0)
    is_blank = total_stds == 0
    is_adequate = ~is_blank
    # Without a distinct signal in any frame, a channel's texture may be as fine as noise.
    for channel in np.flatnonzero(is_distinct.any(axis=0)):
        channel_stds = stds[:, channel]
        sorted_stds = np.sort(channel_stds[channel_stds > 0])
        high_std = sorted_stds[int(parameters.high_contrast_quantile * (len(sorted_stds) - 1) + 0.5)]
        is_faint = channel_stds < parameters.max_blank_contrast * high_std
        is_noisy = channel_stds < parameters.max_blank_signal_fraction * total_stds[:, channel]
        is_blank[:, channel] |= is_faint & is_noisy | (channel_stds == 0)
        is_adequate[:, channel] = channel_stds >= parameters.min_reference_contrast * high_std
    return is_blank, int(is_adequate.sum(axis=1).argmax())


def _iter_blank_warnings(is_blank: Mask, name: str) -> Iterator[PoorFitWarning]:
    is_blank_frame = is_blank.all(axis=1)
    locations = {"": is_blank_frame} | {
        f" in channel {channel}": is_blank[:, channel] & ~is_blank_frame
        for channel in range(is_blank.shape[1])
    }
    for location, is_affected in locations.items():
        if indices := np.flatnonzero(is_affected).tolist():
            subject = (
                f"frame {indices[0]} is" if len(indices) == 1 else f"frames {format_ranges(indices)} are"
            )
            yield PoorFitWarning(
                f"{subject} blank{location} (constant, invalid or only noise) and left unchanged", name
            )


def format_ranges(indices: Sequence[int]) -> str:
    """Return ascending `indices` as text such as "0-2, 7"."""
    runs = [
        [index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    ]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
