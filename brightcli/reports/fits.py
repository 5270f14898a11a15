"""The results of `normalize`: its coefficients and its gate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from brightcli.blocks import Array
from brightcli.engine.normalization.frames import format_ranges
from brightcli.engine.normalization.mosaic import COLOR_NAMES
from brightcli.engine.normalization.result import ChannelFit, Convergence, ImageFit
from brightcli.engine.normalization.settings import NormalizeSettings
from brightcli.engine.registration.alignment import AppliedTransform
from brightcli.reports.report import INLINE, OMIT_IF_NONE, GateResult, Results


@dataclass(frozen=True, kw_only=True)
class FitSettingsRecord:
    """The options of `normalize`, with their defaults resolved. `method` is None under `--apply`."""

    mode: str
    method: str | None
    paper: bool
    ignore_below: float | None
    ignore_above: float | None
    weights: str | None
    dtype: str
    reference_frame: int | None = field(default=None, metadata=OMIT_IF_NONE)
    local: float | None = field(default=None, metadata=OMIT_IF_NONE)
    align: bool | None = field(default=None, metadata=OMIT_IF_NONE)
    transform: str | None = field(default=None, metadata=OMIT_IF_NONE)
    bayer_pattern: str | None = field(default=None, metadata=OMIT_IF_NONE)
    fail_r2: float | None = field(default=None, metadata=OMIT_IF_NONE)

    @classmethod
    def from_settings(cls, settings: NormalizeSettings | None, fit: ImageFit, dtype: DTypeLike) -> Self:
        """Return the record of the `settings` that produced `fit`, which are None if it was stored."""
        options = settings or NormalizeSettings()
        return cls(
            mode=settings.mode if settings else "apply",
            method=settings.resolved_method if settings else None,
            paper=options.paper,
            ignore_below=options.ignore_below,
            ignore_above=options.ignore_above,
            weights="reference" if options.weight_by_reference else None,
            dtype=np.dtype(dtype).name,
            local=options.local,
            align=options.registers_reference or None,
            transform=options.transform,
            bayer_pattern=fit.bayer_pattern,
        )


@dataclass(frozen=True, kw_only=True)
class CoefficientRecord:
    """The fit of one channel. `frame` is set in a series; `image` and `noise` under `--joint`."""

    image: str | None = field(default=None, metadata=OMIT_IF_NONE)
    frame: int | None = field(default=None, metadata=OMIT_IF_NONE)
    channel: int
    channel_name: str | None = field(default=None, metadata=OMIT_IF_NONE)
    fit: ChannelFit = field(metadata=INLINE)
    clipped: int
    noise: float | None = field(default=None, metadata=OMIT_IF_NONE)


@dataclass(frozen=True, kw_only=True)
class ConvergenceRecord:
    """The final state of one iterative fit. `frame` is set in a series."""

    frame: int | None = field(default=None, metadata=OMIT_IF_NONE)
    convergence: Convergence = field(metadata=INLINE)


@dataclass(frozen=True, kw_only=True)
class FitResults(Results):
    """The fits of one job.

    Attributes:
        transform: From the pixels of the reference to those of the image, if the reference was resampled.
        frame_transforms: The same for each frame of a series.
        outliers: Under `--joint`, the paths of the outlying images.
        reference_frames: Under `--per-frame`, the index of the reference frame of each stage position.
        blank_frames: Under `--per-frame`, the indices of the frames that were left unchanged.
    """

    settings: FitSettingsRecord
    gate: GateResult = field(default=GateResult(), metadata=INLINE)
    coefficients: list[CoefficientRecord]
    convergence: list[ConvergenceRecord]
    transform: AppliedTransform | None = field(default=None, metadata=OMIT_IF_NONE)
    frame_transforms: list[AppliedTransform | None] | None = field(default=None, metadata=OMIT_IF_NONE)
    outliers: list[str] | None = field(default=None, metadata=OMIT_IF_NONE)
    reference_frames: list[int] | None = field(default=None, metadata=OMIT_IF_NONE)
    blank_frames: list[int] | None = field(default=None, metadata=OMIT_IF_NONE)

    def get_gate(self) -> GateResult:
        """Return the result of `--fail-r2`."""
        return self.gate

    def evaluate_gate(self) -> Self:
        """Return these results with the gate for `settings.fail_r2`.

        A blank frame fails it. A constant channel, which has no r2, does not.
        """
        min_r2, records = self.settings.fail_r2, self.coefficients
        if min_r2 is None:
            return self
        reasons = []
        if failures := [record for record in records if record.fit.r2 < min_r2]:
            worst = min(failures, key=lambda record: record.fit.r2)
            location = (
                f" in {format_record_label(worst, find_varying_keys(records))}" if len(records) > 1 else ""
            )
            others = f" ({len(failures)} of {len(records)} fits)" if len(failures) > 1 else ""
            reasons.append(f"r2 is {worst.fit.r2:.4g}{location}, below --fail-r2 {min_r2:g}{others}")
        if self.blank_frames and min_r2 > 0:
            reasons.append(f"blank frames: {format_ranges(self.blank_frames)}")
        return replace(self, gate=GateResult(not reasons, "; ".join(reasons) or None))


def find_varying_keys(records: Sequence[CoefficientRecord]) -> list[str]:
    """Return those of "image", "frame" and "channel" that differ between `records`."""
    return [
        key for key in ("image", "frame", "channel") if len({getattr(record, key) for record in records}) > 1
    ]


def format_record_label(record: CoefficientRecord, keys: Sequence[str]) -> str:
    """Return a label such as "frame 3, channel 0", from the `keys` of `record`."""
    labels = {
        "image": record.image,
        "frame": None if record.frame is None else f"frame {record.frame}",
        "channel": f"channel {record.channel}" + (f" ({record.channel_name})" if record.channel_name else ""),
    }
    return ", ".join(filter(None, map(labels.get, keys)))


def create_coefficient_records(
    fits: Sequence[ImageFit], clipped_counts: Array, channel_names: Sequence[str] | None
) -> list[CoefficientRecord]:
    """Return a record for each channel of each fit. `clipped_counts` has the shape [fit, channel]."""
    names = COLOR_NAMES if fits[0].bayer_pattern else channel_names
    return [
        CoefficientRecord(
            frame=frame_index if len(fits) > 1 else None,
            channel=channel_index,
            channel_name=names[channel_index] if names else None,
            fit=channel_fit,
            clipped=int(clipped_counts[frame_index, channel_index]),
        )
        for frame_index, fit in enumerate(fits)
        for channel_index, channel_fit in enumerate(fit.channels)
    ]


def create_convergence_records(fits: Sequence[ImageFit]) -> list[ConvergenceRecord]:
    """Return a record for each of `fits` that an iterative method made."""
    return [
        ConvergenceRecord(frame=frame_index if len(fits) > 1 else None, convergence=fit.convergence)
        for frame_index, fit in enumerate(fits)
        if fit.convergence
    ]


def compute_gain_deviation(gain: float) -> float:
    """Return |log(gain)|, or infinity if `gain` is not positive."""
    return abs(math.log(gain)) if gain > 0 else math.inf
