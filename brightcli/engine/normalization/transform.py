"""Applies fitted gains and offsets to an image."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from brightcli.blocks import Array, Block, Box, Consumer, Grid, Source, map_blocks, scan_blocks
from brightcli.engine.normalization.interpolation import BlockInterpolator
from brightcli.engine.normalization.mosaic import merge_block, split_block, split_colors
from brightcli.engine.normalization.result import ChannelFit, ImageFit
from brightcli.engine.normalization.selection import intersect_masks
from brightcli.errors import BrightcliWarning, ClippingWarning, Parameter, ShapeMismatchError

# This many float64 values fit in the L2 cache.
CHUNK_VALUE_COUNT = 1 << 16
# Clipping a larger fraction of the values gives a `ClippingWarning`.
MAX_CLIPPED_FRACTION = 0.01


class AppliedFits(NamedTuple):
    """The result of `apply_fits`.

    Attributes:
        clipped_counts: [fit, channel], the number of valid values outside the range of the output type.
        warnings: Those of the fits, then a `ClippingWarning` if one applies.
    """

    clipped_counts: Array
    warnings: tuple[BrightcliWarning, ...]


def apply_fits(
    frames: Sequence[Source], fits: Sequence[ImageFit], dtype: DTypeLike, consumers: Sequence[Consumer[Any]]
) -> AppliedFits:
    """Compute `a * frame + b` for each frame in one scan, and pass the blocks to that frame's consumer.

    Args:
        frames: The time points of one image.
        fits: One fit for each frame, or one for each z plane of a single frame.
        dtype: The output type. Values are clipped to its range, and rounded if it is an integer type.
        consumers: One for each frame. Invalid pixels stay invalid in the blocks that they receive.

    Raises:
        ShapeMismatchError: A fit and its frame have different channel counts.
    """
    fits_per_frame = len(fits) // len(frames)
    frame_counts = []
    for index, (frame, consumer) in enumerate(zip(frames, consumers, strict=True)):
        frame_fits = fits[index * fits_per_frame : (index + 1) * fits_per_frame]
        applier = _TransformConsumer(_LinearTransform(frame, frame_fits, dtype), consumer)
        scan_blocks(frame, applier, label="writing")
        frame_counts.append(applier.clipped_counts)
    clipped_counts = np.concatenate(frame_counts)
    warnings = [warning for fit in fits for warning in fit.warnings]
    value_count = sum(frame.channel_count * frame.pixel_count for frame in frames)
    clipped_fraction = int(clipped_counts.sum()) / value_count
    if clipped_fraction > MAX_CLIPPED_FRACTION:
        message = (
            t"{100 * clipped_fraction:.3g}% of the result is clipped to the range of {np.dtype(dtype).name}; "
            t"{Parameter('dtype', 'float32')} preserves every value"
        )
        warnings.append(ClippingWarning(message, frames[0].name))
    return AppliedFits(clipped_counts, tuple(warnings))


def transform_source(image: Source, fit: ImageFit, dtype: DTypeLike) -> Source:
    """Return a lazy view of the values that `apply_fits` computes for `image`."""
    transform = _LinearTransform(image, [fit], dtype)
    return map_blocks(
        lambda box, block: transform.transform_block(box, block)[0],
        image,
        channel_count=image.channel_count,
        dtype=dtype,
    )


def compute_difference(image: Source, fits: Sequence[ImageFit], reference: Source) -> Source:
    """Return a lazy float32 view of the transformed `image`, before rounding and clipping, minus `reference`.

    `fits` has one fit, or one for each z plane of `image`; `reference` is then a single plane.
    """
    return _DifferenceSource(image, _LinearTransform(image, fits, np.float64), reference)


class _DifferenceSource(Source):
    def __init__(self, image: Source, transform: _LinearTransform, reference: Source) -> None:
        super().__init__(image.shape, np.float32, image.name)
        self._image, self._transform, self._reference = image, transform, reference

    def read(self, box: Box) -> Block:
        result, _ = self._transform.transform_block(box, self._image.read(box))
        if self._reference.spatial_shape[0] == 1:
            box = Box((0, *box.start[1:]), (1, *box.stop[1:]))
        reference = self._reference.read(box)
        difference = (result.data - reference.fill_invalid(0)).astype(np.float32)
        valid = intersect_masks(result.valid, reference.valid)
        return Block(
            difference, None if valid is None else np.broadcast_to(valid, (len(valid), *difference.shape[1:]))
        )


class _LinearTransform:
    """`a * image + b` in `dtype`. `fits` has one fit, or one for each z plane of `image`."""

    def __init__(self, image: Source, fits: Sequence[ImageFit], dtype: DTypeLike) -> None:
        self._bayer_pattern = fits[0].bayer_pattern
        image = split_colors(image, self._bayer_pattern)
        self._spatial_shape = image.spatial_shape
        for fit in fits:
            if len(fit.channels) != image.channel_count:
                raise ShapeMismatchError(
                    f"has {image.channel_count} channel(s) but the fit has {len(fit.channels)}", image.name
                )
        self.count_shape = (len(fits), image.channel_count)
        self._fits = fits
        self._dtype: np.dtype[Any] = np.dtype(dtype)
        self._is_integer = self._dtype.kind in "iu"
        limits: Any = np.iinfo(self._dtype.name) if self._is_integer else np.finfo(self._dtype.name)
        self._minimum, self._maximum = float(limits.min), float(limits.max)
        if self._maximum > limits.max:  # the largest 64-bit integer rounds up as a float
            self._maximum = float(np.nextafter(self._maximum, 0))

    def transform_block(self, box: Box, block: Block) -> tuple[Block, Array]:
        """Return the transformed block, and its number of clipped valid values as [fit, channel]."""
        if self._bayer_pattern:
            block = split_block(box, block, self._bayer_pattern)
        output = np.empty(block.data.shape, self._dtype)
        clipped_counts = np.zeros(self.count_shape, np.int64)
        data = block.fill_invalid(0) if block.data.dtype.kind == "f" else block.data
        valid = None if block.valid is None else np.broadcast_to(block.valid, data.shape)
        planes_by_fit = {0: slice(None)}
        if len(self._fits) > 1:
            planes_by_fit = {box.start[0] + plane: slice(plane, plane + 1) for plane in range(box.shape[0])}
        for fit_index, planes in planes_by_fit.items():
            fit = self._fits[fit_index]
            local = fit.local_coefficients and BlockInterpolator(
                fit.local_coefficients, self._spatial_shape, box
            )
            for channel, line in enumerate(fit.channels):
                index = (channel, planes)
                chunks = (
                    _iter_local_chunks(data[index], local, channel)
                    if local
                    else _iter_chunks(data[index], line)
                )
                channel_valid = None if valid is None else valid[index].ravel()
                clipped_counts[fit_index, channel] = self._store_chunks(
                    chunks, channel_valid, output[index].reshape(-1)
                )
        result = Block(output, block.valid)
        return merge_block(
            box, result, self._bayer_pattern
        ) if self._bayer_pattern else result, clipped_counts

    def _store_chunks(self, chunks: Iterable[_Chunk], valid: Array | None, output: Array) -> int:
        """Round and clip `chunks` into the 1-D `output`. Return the number of clipped valid values."""
        clipped_count = start = 0
        for values, low, high in chunks:
            span = slice(start, start + len(values))
            if self._is_integer:
                np.rint(values, out=values)
            if low < self._minimum or high > self._maximum:
                out_of_range = (values < self._minimum) | (values > self._maximum)
                if valid is not None:
                    out_of_range &= valid[span]
                clipped_count += int(np.count_nonzero(out_of_range))
                values.clip(self._minimum, self._maximum, out=values)
            output[span] = values
            start = span.stop
        return clipped_count


class _Chunk(NamedTuple):
    """Consecutive transformed values as a 1-D float64 array, and bounds on them."""

    values: Array
    low: float
    high: float


def _iter_chunks(volume: Array, line: ChannelFit) -> Iterator[_Chunk]:
    values = volume.ravel()
    low, high = sorted(line.a * float(value) + line.b for value in (values.min(), values.max()))
    buffer = np.empty(min(len(values), CHUNK_VALUE_COUNT))
    for start in range(0, len(values), CHUNK_VALUE_COUNT):
        chunk = buffer[: len(values) - start]
        chunk[:] = values[start : start + CHUNK_VALUE_COUNT]
        chunk *= line.a
        chunk += line.b
        yield _Chunk(chunk, low, high)


def _iter_local_chunks(volume: Array, coefficients: BlockInterpolator, channel: int) -> Iterator[_Chunk]:
    row_count = max(1, CHUNK_VALUE_COUNT // 2 // volume.shape[2])
    for plane, start in product(range(len(volume)), range(0, volume.shape[1], row_count)):
        rows = slice(start, start + row_count)
        chunk = coefficients.interpolate_rows(2 * channel, plane, rows)
        chunk *= volume[plane, rows]
        chunk += coefficients.interpolate_rows(2 * channel + 1, plane, rows)
        yield _Chunk(chunk.ravel(), chunk.min(), chunk.max())


class _TransformConsumer(Consumer[tuple[Any, Array]]):
    """Passes transformed blocks to another consumer, and counts the clipped values."""

    def __init__(self, transform: _LinearTransform, consumer: Consumer[Any]) -> None:
        self._transform = transform
        self._consumer = consumer
        self.clipped_counts = np.zeros(transform.count_shape, np.int64)

    def start(self, grid: Grid) -> None:
        self._consumer.start(grid)

    def process_block(self, box: Box, block: Block, /, *others: Block) -> tuple[Any, Array]:
        transformed, clipped_counts = self._transform.transform_block(box, block)
        return self._consumer.process_block(box, transformed), clipped_counts

    def merge_result(self, result: tuple[Any, Array], /) -> None:
        consumer_result, clipped_counts = result
        self._consumer.merge_result(consumer_result)
        self.clipped_counts += clipped_counts
