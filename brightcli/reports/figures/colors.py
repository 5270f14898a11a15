"""Conversion of intensities and p-values to 8-bit RGB."""

from typing import NamedTuple, Self

import numpy as np

from brightcli.blocks import Array, Mask, Source, sample_patches
from brightcli.blocks.downsampling import select_channels

NODATA_COLOR = (176, 190, 204)
OUTLINE_COLOR = (255, 40, 150)
# Evenly spaced in log p, from the value expected without change down to `COLORMAP_DECADE_COUNT` below it.
P_VALUE_COLORMAP = np.array(
    [(252, 252, 246), (250, 226, 160), (244, 152, 70), (204, 56, 66), (112, 24, 108), (20, 12, 52)]
)
COLORMAP_DECADE_COUNT = 6
MAX_DISPLAY_CHANNEL_COUNT = 3


class ContrastStretch(NamedTuple):
    """A mapping from intensities to display values.

    Attributes:
        low: The intensity displayed as black; a scalar or [C, 1, 1].
        high: The intensity displayed as white; likewise.
        gamma: The exponent applied after rescaling to 0..1.
    """

    low: Array
    high: Array
    gamma: float = 1

    @classmethod
    def fit(cls, source: Source, *, sample_size: int = 1 << 17, target_mean: float = 0.3) -> Self:
        """Fit a stretch that clips 0.1% of each channel at each end; the identity for 8-bit RGB.

        Gamma, between 2/3 and 1, raises the mean display value of a dark image toward `target_mean`.
        """
        if source.dtype == np.uint8 and source.channel_count == 3:
            return cls(np.array(0), np.array(255))
        # Sample at full resolution: downsampling narrows the range, and the zoomed panels use it too.
        (block,) = sample_patches(select_display_channels(source), budget=sample_size)
        values = np.where(True if block.valid is None else block.valid, block.data, np.nan)
        values = values.reshape(len(values), 1, -1)
        ranges = [compute_value_range(channel, 0.001) for channel in values]
        low, high = np.transpose(ranges)[..., None, None]
        rescaled = cls(low, high)._rescale(values)
        valid_count = np.isfinite(rescaled).sum()
        mean = np.nansum(rescaled) / max(valid_count, 1)
        mean = np.clip(mean, target_mean**1.5, target_mean)
        return cls(low, high, np.log(target_mean) / np.log(mean))

    def convert_to_rgb(self, values: Array) -> Array:
        """Convert `values[C, Y, X]` to uint8 [Y, X, 3]: one channel is gray, two are magenta and green."""
        channels = np.arange(3) % len(values)
        rgb = np.moveaxis(self._rescale(values)[channels], 0, -1)
        return _quantize_rgb(255 * rgb, np.isnan(rgb.sum(axis=-1)))

    def _rescale(self, values: Array) -> Array:
        linear = (values - self.low) / (self.high - self.low)
        rescaled: Array = np.clip(linear, 0, 1) ** self.gamma
        return rescaled


def select_display_channels(source: Source) -> Source:
    """Return a view of the first `MAX_DISPLAY_CHANNEL_COUNT` channels of `source`."""
    return select_channels(source, list(range(min(source.channel_count, MAX_DISPLAY_CHANNEL_COUNT))))


def apply_p_value_colormap(decades: Array) -> Array:
    """Return float RGB [..., 3] in 0..255 for p-values that are `decades` below the top of the colormap."""
    positions = np.linspace(0, COLORMAP_DECADE_COUNT, len(P_VALUE_COLORMAP))
    return np.stack([np.interp(decades, positions, channel) for channel in P_VALUE_COLORMAP.T], axis=-1)


def convert_p_values_to_rgb(p_values: Array, max_p: float) -> Array:
    """Convert `p_values[Y, X]`, NaN where invalid, to uint8 [Y, X, 3], with the colormap's top at `max_p`."""
    with np.errstate(divide="ignore"):
        decades = np.log10(max_p / p_values)
    return _quantize_rgb(apply_p_value_colormap(decades), np.isnan(p_values))


def compute_value_range(values: Array, tail_fraction: float) -> tuple[float, float]:
    """Return the range of the finite `values` without `tail_fraction` at each end; low < high always."""
    finite_values = values[np.isfinite(values)].astype(float)
    if not finite_values.size:
        return 0, 1
    low, high = np.quantile(finite_values, (tail_fraction, 1 - tail_fraction))
    if low == high:
        low, high = finite_values.min(), finite_values.max()
    margin = max(abs(low) / 100, 0.5) if low == high else 0
    return low - margin, high + margin


def _quantize_rgb(rgb: Array, invalid: Mask) -> Array:
    filled = np.where(invalid[..., None], NODATA_COLOR, rgb)
    return filled.round().astype(np.uint8)
