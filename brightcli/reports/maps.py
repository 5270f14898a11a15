"""The results of `subtract` and `fuse`: statistics of a p-value map."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from brightcli.engine.change.histogram import EmpiricalCdf
from brightcli.engine.change.maps import PValueMap
from brightcli.engine.registration.alignment import AlignedPair, AppliedTransform
from brightcli.reports.alignment import combine_alignments, describe_alignment
from brightcli.reports.report import INLINE, Results


@dataclass(frozen=True, kw_only=True)
class MapStatistics:
    """Statistics of a p-value map.

    Attributes:
        valid_pixels: The number of valid p-values.
        excluded_fraction: The fraction of them excluded from the model as changed.
        flatness: The empirical CDF by significance level. Under no change, each value equals its level.
        shift: The translation applied to AFTER, in pixels by axis name, if it was registered.
        transform: How AFTER was resampled, if it was.
        compared_fraction: The fraction of BEFORE's valid pixels within the mask that was compared.
        detection_limit: As in `PValueMap`; of a series, the highest.
    """

    valid_pixels: int
    excluded_fraction: float
    flatness: dict[str, float]
    shift: dict[str, float] | None
    transform: AppliedTransform | None = None
    compared_fraction: float | None = None
    detection_limit: float | None = None

    @property
    def significant_fraction(self) -> float:
        """The fraction of the valid pixels with p <= 0.001."""
        return self.flatness["0.001"]


@dataclass(frozen=True, kw_only=True)
class MapResults(Results):
    """The statistics of all frames together, and of each."""

    total: MapStatistics = field(metadata=INLINE)
    frames: list[MapStatistics]


def measure_map(p_value_map: PValueMap, cdf: EmpiricalCdf, pair: AlignedPair | None = None) -> MapStatistics:
    """Return the statistics of `p_value_map`, a comparison of `pair`. `cdf` must have scanned it once."""
    return MapStatistics(
        valid_pixels=cdf.valid_pixels,
        excluded_fraction=p_value_map.excluded_fraction,
        flatness=cdf.compute_fractions(),
        **describe_alignment(pair, cdf.valid_pixels // p_value_map.source.channel_count),
        detection_limit=p_value_map.detection_limit,
    )


def combine_map_statistics(frames: Sequence[MapStatistics]) -> MapStatistics:
    """Return the statistics of all `frames`, each weighted by its valid pixel count."""
    if len(frames) == 1:
        return frames[0]
    valid_count = sum(frame.valid_pixels for frame in frames)
    weighted_frames = [(frame.valid_pixels / valid_count, frame) for frame in frames if frame.valid_pixels]
    return MapStatistics(
        valid_pixels=valid_count,
        excluded_fraction=sum(weight * frame.excluded_fraction for weight, frame in weighted_frames),
        flatness={
            level: sum(weight * frame.flatness[level] for weight, frame in weighted_frames)
            for level in frames[0].flatness
        },
        **combine_alignments(frame.compared_fraction for frame in frames),
        detection_limit=combine_detection_limits(frame.detection_limit for frame in frames),
    )


def combine_detection_limits(limits: Iterable[float | None]) -> float | None:
    """Return the highest of the known `limits`."""
    return max((limit for limit in limits if limit is not None), default=None)
