"""The statistical options of change detection, validated once for the commands and the Python API."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args, override

from brightcli.errors import InterfaceText, Parameter, require

# Typer reads these aliases at run time, so they are not `type` statements.
Tail = Literal["both", "brighter", "darker"]
Window = Literal["cross", "none"] | int
TransformKind = Literal["shift", "rigid", "affine", "perspective"]

# From the simplest to the most general.
TRANSFORM_KINDS: tuple[TransformKind, ...] = get_args(TransformKind)
DEFAULT_FDR = 0.05
MAX_BIN_COUNT = 2048
MAX_SMOOTHING_SIGMA = 32.0
MAX_WINDOW_SIZE = 63
MAX_MIN_WIDTH = 64


def _require_range(name: str, value: float | None, minimum: float, maximum: float) -> None:
    require(
        value is None or minimum <= value <= maximum,
        t"{Parameter(name)} must be between {minimum:g} and {maximum:g}, got {value}",
    )


def _require_probability(name: str, value: float | None) -> None:
    require(value is None or 0 < value < 1, t"{Parameter(name)} must be between 0 and 1, got {value}")


def validate_levels(levels: Sequence[float]) -> tuple[float, ...]:
    """Return the distinct `levels` of the `volumes` table, in order. The first is that of the mask.

    Raises:
        ParameterError: A level is not strictly between 0 and 1.
    """
    for level in levels:
        _require_probability("level", level)
    return tuple(dict.fromkeys(levels))


@dataclass(frozen=True, kw_only=True)
class PairSettings:
    """How two images are compared.

    Attributes:
        bootstrap: Whether the model is fitted to automatically selected inliers, or to all pixels.
        tail: The sign of the differences that count as change.
        smooth: The sigma, in pixels, of a Gaussian filter applied to both images first.
        align: Whether a misalignment is corrected first. None also corrects it, except in rendered images
            and in the published algorithm.
        transform: The most general model of that correction. Setting it implies `align`.
        min_change: A smaller absolute difference, in the units of the second image, is no change.
    """

    bootstrap: bool = True
    tail: Tail = "both"
    smooth: float | None = None
    align: bool | None = None
    transform: TransformKind | None = None
    min_change: float = 0.0

    def __post_init__(self) -> None:
        require(
            self.tail in get_args(Tail),
            t"{Parameter('tail')} must be both, brighter or darker, got {self.tail!r}",
        )
        _require_range("smooth", self.smooth, 0, MAX_SMOOTHING_SIGMA)
        require(
            0 <= self.min_change < math.inf,
            t"{Parameter('min_change')} must be finite and not negative, got {self.min_change}",
        )
        require(
            self.transform in (None, *TRANSFORM_KINDS),
            t"{Parameter('transform')} must be shift, rigid, affine or perspective, got {self.transform!r}",
        )
        require(
            self.transform is None or self.align is not False,
            t"{Parameter('transform')} cannot be used with {InterfaceText('--no-align', '`align=False`')}",
        )

    @property
    def is_alignment_enabled(self) -> bool:
        """Whether the images are registered by their content."""
        return self.align is None or bool(self.align)


@dataclass(frozen=True, kw_only=True)
class SubtractSettings(PairSettings):
    """The options of `subtract`.

    Attributes:
        paper: Whether the published algorithm is used.
        bins: With `paper`, the number of equal bins on each axis of the scattergram.
        per_channel: Whether each channel gets its own map.
    """

    paper: bool = False
    bins: int | None = None
    per_channel: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.bins is None or self.paper,
            t"{Parameter('bins')} requires {Parameter('paper', True)}: the default bins are adaptive",
        )
        require(
            not (self.paper and self.min_change),
            t"{Parameter('min_change')} cannot be used with {Parameter('paper', True)}: "
            t"the published algorithm has no minimum change",
        )
        _require_range("bins", self.bins, 2, MAX_BIN_COUNT)

    @property
    @override
    def is_alignment_enabled(self) -> bool:
        is_default = self.align is None and self.transform is None
        return super().is_alignment_enabled and not (self.paper and is_default)


@dataclass(frozen=True, kw_only=True)
class FuseSettings:
    """The options of `fuse`.

    Attributes:
        window: The neighborhood whose p-values are combined; see `resolve_window` for the default.
        paper: Whether Fisher's method is used without a correction for correlated noise.
        in_plane: Whether the window of a volume is restricted to the pixel's own z plane.
    """

    window: Window | None = None
    paper: bool = False
    in_plane: bool = False

    def __post_init__(self) -> None:
        window = self.window
        require(
            window in (None, "cross", "none")
            or (isinstance(window, int) and window % 2 == 1 and 1 <= window <= MAX_WINDOW_SIZE),
            t"{Parameter('window')} must be cross, none or an odd number up to {MAX_WINDOW_SIZE}, "
            t"got {window!r}",
        )

    def resolve_window(self, map_count: int) -> Window:
        """Return `window` or its default: "cross" for one map, "none" for several."""
        return self.window or ("cross" if map_count == 1 else "none")


@dataclass(frozen=True, kw_only=True)
class ThresholdSettings:
    """How a p-value map becomes a mask. At most one of `level`, `fdr` and `split` is set.

    Attributes:
        level: The significance level.
        fdr: The false discovery rate. `threshold` uses `DEFAULT_FDR` if no rule is set.
        split: Whether the threshold is chosen automatically, which is the default of `detect`.
        min_size: Regions with fewer pixels are removed.
        min_width: Regions that are nowhere this many pixels wide are removed.
    """

    level: float | None = None
    fdr: float | None = None
    split: bool = False
    min_size: int = 1
    min_width: float = 0

    def __post_init__(self) -> None:
        require(
            self.rule_count <= 1,
            t"choose one of {Parameter('level')}, {Parameter('fdr')} and {Parameter('split')}",
        )
        _require_probability("level", self.level)
        _require_probability("fdr", self.fdr)
        require(self.min_size >= 0, t"{Parameter('min_size')} must not be negative, got {self.min_size}")
        _require_range("min_width", self.min_width, 0, MAX_MIN_WIDTH)

    @property
    def rule_count(self) -> int:
        """How many of `level`, `fdr` and `split` are set."""
        return (self.level is not None) + (self.fdr is not None) + self.split
