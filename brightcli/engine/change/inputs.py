"""The preparation of a pair: masking, validation, removal of redundant channels, smoothing."""

from dataclasses import replace

import numpy as np

from brightcli.blocks import (
    Array,
    Block,
    Box,
    Consumer,
    Source,
    apply_mask,
    intersect_valid_masks,
    map_blocks,
    materialize_source,
    require_same_shape,
    scan_blocks,
    select_channel,
)
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.engine.change.filters import FilterGeometry, filter_separable
from brightcli.engine.change.training import TrainingSample
from brightcli.errors import DegenerateImageError
from brightcli.spatial.spacing import Spacing
from brightcli.structures import internal_dataclass

# A narrower Gaussian gives its neighbors a weight that float32 cannot resolve.
MIN_SMOOTHING_SIGMA = 0.15
# A fill value lies more than this multiple of the range of all other values outside that range.
MIN_FILL_GAP = 3.0


@internal_dataclass
class Pair:
    """Two images that are ready to be compared.

    Attributes:
        before: BEFORE, invalid outside the mask.
        after: AFTER, on the same grid.
        geometry: Their geometry.
        after_channels: For each channel of the original AFTER, the index of the channel of `after` that
            represents it; None if it is constant in both images.
        sample: The training sample of `before` and `after`, if it has been read.
        has_alpha: Whether the last channel of both images is opacity.
    """

    before: Source
    after: Source
    geometry: FilterGeometry
    after_channels: tuple[int | None, ...]
    sample: TrainingSample | None = None
    has_alpha: bool = False

    def select_channel(self, channel: int) -> Pair:
        """Return the pair of one channel of each image."""
        before, after = (select_channel(source, channel) for source in (self.before, self.after))
        return Pair(before, after, self.geometry, (0,))

    def smooth(self, sigma: float | None) -> Pair:
        """Return the pair smoothed by a Gaussian of `sigma` over the pixels that are valid in both."""
        if not sigma or sigma < MIN_SMOOTHING_SIGMA:
            return self
        before, after = (
            _smooth_source(self.before, self.after, sigma),
            _smooth_source(self.after, self.before, sigma),
        )
        return replace(self, before=before, after=after, sample=None)

    def read_sample(self, training_mask: Source | None) -> TrainingSample:
        """Return the training sample within `training_mask`. Raise `DegenerateImageError` if it is empty."""
        if self.sample and training_mask is None:
            return self.sample
        sample = TrainingSample.read([apply_mask(self.before, training_mask), self.after], self.geometry)
        if not sample.core.any():
            raise create_no_valid_pixel_error(training_mask, self.before, self.after)
        return sample


def join_names(*sources: Source | None) -> str:
    """Return the distinct names of `sources`, as the subject of a message."""
    return ", ".join(dict.fromkeys(source.name for source in sources if source is not None))


def create_no_valid_pixel_error(*sources: Source | None) -> DegenerateImageError:
    """Return the error for `sources` that have no valid pixel in common."""
    return DegenerateImageError(
        "no pixel is valid: the mask is empty, or all pixels are nodata or NaN", join_names(*sources)
    )


def prepare_pair(
    before: Source,
    after: Source,
    mask: Source | None,
    spacing: Spacing | None,
    *,
    keep_channels: bool = False,
) -> Pair:
    """Return the masked pair, not yet smoothed.

    Unless `keep_channels` is set, identical channels are merged, and those that are constant in both images
    are dropped.

    Raises:
        ShapeMismatchError: The spatial shapes differ.
        DegenerateImageError: No pixel is valid, or one image is constant and the other is a scene.
    """
    require_same_shape(before, after, mask)
    has_alpha = before.has_alpha or after.has_alpha
    geometry = FilterGeometry.from_spacing(before.spatial_shape, spacing)
    sources = [apply_mask(before, mask), after]
    sample = TrainingSample.read(sources, geometry)
    if not sample.core.any():
        raise create_no_valid_pixel_error(mask, before, after)
    if (fill_value := _find_shared_fill(sample)) is not None:
        sources[0] = _invalidate_value(sources[0], after, fill_value)
        sample = TrainingSample.read(sources, geometry)
    statistics = [_measure_channels(sources, sample, index) for index in range(2)]
    for index, own in enumerate(statistics):
        # Marks on a blank page can be compared with the blank page, but a scene cannot.
        if own.is_constant.all() and sample.is_constant[1 - index][sample.core].mean() < 0.5:
            raise DegenerateImageError(
                f"the image is constant ({own.minimum[0]:g} everywhere), so there is nothing to compare; "
                "check that it is the right file",
                sources[index].name,
            )
    pair = Pair(sources[0], after, geometry, tuple(range(after.channel_count)), sample, has_alpha)
    return pair if keep_channels else _reduce_channels(pair, sample, statistics)


def _find_shared_fill(sample: TrainingSample) -> float | None:
    """Return an undeclared nodata value that both images have at the same pixels, such as -9999."""
    if sample.blocks[0].data.dtype.itemsize == 1:
        return None
    before, after = (block.data[0][sample.core] for block in sample.blocks)
    for extreme in (before.min(), before.max()):
        is_extreme = before == extreme
        if not extreme or is_extreme.all() or not (after[is_extreme] == extreme).any():
            continue
        others = before[~is_extreme]
        low, high = float(others.min()), float(others.max())
        gap = max(low - float(extreme), float(extreme) - high)
        if gap > MIN_FILL_GAP * (high - low) and len(set(others[:: 1 + len(others) // 1000].tolist())) > 16:
            return float(extreme)
    return None


def _invalidate_value(source: Source, other: Source, value: float) -> Source:
    def invalidate_block(_: Box, block: Block, other_block: Block) -> Block:
        is_data = (block.data[:1] != np.float64(value)) | (other_block.data[:1] != np.float64(value))
        return Block(block.data, is_data if block.valid is None else is_data & block.valid)

    return map_blocks(invalidate_block, source, other, channel_count=source.channel_count, dtype=source.dtype)


class ChannelStatistics(Consumer[list[Array]]):
    """The range of each channel of the first source, over the pixels that are valid in all sources."""

    def __init__(self, channel_count: int) -> None:
        self.minimum = np.full(channel_count, np.inf)
        self.maximum = np.full(channel_count, -np.inf)
        self.is_gray = channel_count > 1

    @property
    def is_constant(self) -> Array:
        """Whether each channel has a single value."""
        return np.asarray(self.minimum == self.maximum)

    def process_block(self, box: Box, block: Block, /, *others: Block) -> list[Array]:
        valid = intersect_valid_masks(block, *others)
        values = block.data.reshape(len(block.data), -1) if valid is None else block.data[:, valid[0]]
        return (
            [values.min(axis=1), values.max(axis=1), (values[1:] == values[0]).all()] if values.size else []
        )

    def merge_result(self, result: list[Array], /) -> None:
        if result:
            self.minimum, self.maximum = (
                np.minimum(self.minimum, result[0]),
                np.maximum(self.maximum, result[1]),
            )
            self.is_gray &= bool(result[2])


def _measure_channels(sources: list[Source], sample: TrainingSample, index: int) -> ChannelStatistics:
    """Return the statistics of the sample, or of the whole image if the sample suggests a redundancy."""
    statistics = ChannelStatistics(sources[index].channel_count)
    blocks = sample.blocks[index], sample.blocks[1 - index]
    statistics.merge_result(statistics.process_block(Box.from_shape(sample.shape), *blocks))
    if not sample.is_complete and (statistics.is_gray or statistics.is_constant.any()):
        scan_blocks([sources[index], sources[1 - index]], statistics, label="measuring channels")
    return statistics


def _reduce_channels(pair: Pair, sample: TrainingSample, statistics: list[ChannelStatistics]) -> Pair:
    selections = [[0] if each.is_gray else list(range(len(each.minimum))) for each in statistics]
    if pair.before.channel_count == pair.after.channel_count:
        is_constant = statistics[0].is_constant & statistics[1].is_constant
        is_constant[-1] &= not pair.has_alpha
        varying = np.flatnonzero(~is_constant).tolist() or list(range(len(is_constant)))
        selections = [[0] if all(each.is_gray for each in statistics) else varying] * 2
    if [len(selection) for selection in selections] == [pair.before.channel_count, pair.after.channel_count]:
        return pair

    def select_block(block: Block, channels: list[int]) -> Block:
        return Block(block.data[channels], intersect_valid_masks(block))

    def select_source(source: Source, channels: list[int]) -> Source:
        return map_blocks(
            lambda _, block: select_block(block, channels),
            source,
            channel_count=len(channels),
            dtype=source.dtype,
        )

    before, after = map(select_source, (pair.before, pair.after), selections, strict=True)
    is_merged = statistics[1].is_gray and len(selections[1]) == 1
    positions = {channel: position for position, channel in enumerate(selections[1])}
    after_channels = tuple(
        0 if is_merged else positions.get(index) for index in range(pair.after.channel_count)
    )
    sample = replace(sample, blocks=list(map(select_block, sample.blocks, selections, strict=True)))
    return replace(pair, before=before, after=after, after_channels=after_channels, sample=sample)


def _smooth_source(source: Source, other: Source, sigma: float) -> Source:
    """Return `source` smoothed and stored, since a wide halo makes repeated lazy reads expensive."""
    import cv2

    dtype = np.result_type(source.dtype, np.float32)
    halo = to_shape_zyx(int(np.ceil(2 * sigma)) if size > 1 else 0 for size in source.spatial_shape)
    kernels = [np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2) for radius in halo]
    kernels = [(kernel / kernel.sum()).astype(dtype) for kernel in kernels]

    def smooth_block(box: Box, block: Block, other_block: Block) -> Block:
        valid = intersect_valid_masks(block, other_block)
        weights = np.ones((1, *box.shape), dtype) if valid is None else valid.astype(dtype)
        values = Block(block.data, valid).fill_invalid(0).astype(dtype)
        totals, weights = (filter_separable(each, kernels, cv2.BORDER_CONSTANT) for each in (values, weights))
        return Block(totals / np.maximum(weights, 1e-30), valid)

    lazy = map_blocks(smooth_block, source, other, halo=halo, channel_count=source.channel_count, dtype=dtype)
    return materialize_source(lazy, label="smoothing")
