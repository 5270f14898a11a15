"""The results of brightness fits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from brightcli.blocks import Source
from brightcli.engine.normalization.moments import Line, Moments
from brightcli.errors import BrightcliWarning

# A fit with a lower r2 gets a `PoorFitWarning`.
MIN_ACCEPTABLE_R2 = 0.5
# With a lower r2, a least-squares line would keep less than a quarter of the contrast: the fit is rejected.
MIN_MEANINGFUL_R2 = 0.05


class LineEstimate(NamedTuple):
    """The output of an estimator for one channel.

    Attributes:
        line: The fitted line.
        moments: The moments of the inliers.
        inlier_fraction: The fraction of the usable pixels that are inliers.
        fits_majority: Whether most usable pixels are close to the line.
    """

    line: Line
    moments: Moments
    inlier_fraction: float = 1.0
    fits_majority: bool = True


@dataclass(frozen=True, kw_only=True)
class ChannelFit:
    """The transform `a * image + b` of one channel.

    The statistics are weighted, cover the pixels in the fit, and are NaN if unknown.

    Attributes:
        a: The gain.
        b: The offset.
        r2: The squared correlation between the image and the reference.
        rmse_before: The root mean square difference between the image and the reference.
        rmse_after: The same for the transformed image, before rounding and clipping.
        pixels: The number of pixels in the fit.
        excluded: The number of valid pixels with zero weight: clipped, out of range, or outliers.
    """

    a: float
    b: float
    r2: float = math.nan
    rmse_before: float = math.nan
    rmse_after: float = math.nan
    pixels: int = 0
    excluded: int = 0

    @classmethod
    def from_moments(cls, line: Line, moments: Moments, *, pixel_count: int, valid_count: int) -> Self:
        """Return `line` with statistics from `moments`; it used `pixel_count` of `valid_count` pixels."""
        return cls(
            a=line.a,
            b=line.b,
            r2=moments.r2,
            rmse_before=moments.compute_rmse(Line(1.0, 0.0)),
            rmse_after=moments.compute_rmse(line),
            pixels=pixel_count,
            excluded=valid_count - pixel_count,
        )


IDENTITY_FIT = ChannelFit(a=1.0, b=0.0)


@dataclass(frozen=True, kw_only=True)
class Convergence:
    """The final state of an iterative fit.

    Attributes:
        iterations: The number of iterations.
        converged: Whether the tolerance was reached within the iteration limit.
        sampled_pixels: The number of pixels in the sample.
        trusted_pixels: The number of inliers in the sample.
        correlations: For IR-MAD, the canonical correlations in descending order.
    """

    iterations: int
    converged: bool
    sampled_pixels: int
    trusted_pixels: int
    correlations: tuple[float, ...] | None = None


@dataclass(frozen=True)
class ImageFit:
    """The fit of one image or frame.

    Attributes:
        channels: The line of each channel, or of red, green and blue if `bayer_pattern` is set.
        convergence: None for a closed-form method.
        warnings: The warnings about this fit.
        local_coefficients: If set, `LocalFit.coefficients`, which are applied instead of the lines.
        bayer_pattern: The colors of the first 2 x 2 pixels, if the image is a Bayer mosaic.
    """

    channels: tuple[ChannelFit, ...]
    convergence: Convergence | None = None
    warnings: tuple[BrightcliWarning, ...] = ()
    local_coefficients: Source | None = None
    bayer_pattern: str | None = None

    def select_channels(self, indices: Sequence[int] | None) -> Self:
        """Return this fit, which must not be local, with the channels at `indices`; all if that is None."""
        if indices is None:
            return self
        return replace(self, channels=tuple(self.channels[index] for index in indices))
