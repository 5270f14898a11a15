"""P-value maps, as the stages pass them to each other."""

from dataclasses import replace

import numpy as np

from brightcli.blocks import (
    Block,
    Box,
    Consumer,
    ShapeZYX,
    Source,
    map_blocks,
    materialize_source,
    scan_blocks,
)
from brightcli.errors import BrightcliError, BrightcliWarning, InterfaceText
from brightcli.provenance import Provenance
from brightcli.structures import internal_dataclass

# P-values lie in (0, 1], so that their logarithm exists.
MIN_P_VALUE = float(np.finfo(np.float32).tiny)
# Zeros on at least this fraction of the border of another program's map mark the area outside its mask.
MIN_BACKGROUND_BORDER_FRACTION = 0.2
UNRELATED_MESSAGE = "the images show different structure throughout, so they may not be of the same scene"


@internal_dataclass
class PValueMap:
    """A lazily computed map, and what is known about it.

    Attributes:
        source: The float32 p-values.
        provenance: How they were computed.
        excluded_fraction: The fraction of valid pixels that did not calibrate them.
        warnings: Those of the computation.
        difference: AFTER minus its prediction, if the map was computed from a pair.
        detection_limit: The step, in the units of AFTER, at which a 5 x 5 patch is typically flagged.
        resolution: The smallest p-value that the map's file can store; 0 if that is no limit.
    """

    source: Source
    provenance: Provenance
    excluded_fraction: float = 0.0
    warnings: tuple[BrightcliWarning, ...] = ()
    difference: Source | None = None
    detection_limit: float | None = None
    resolution: float = 0.0

    def materialize(self) -> PValueMap:
        """Return this map with its p-values computed and stored, for a caller that reads them repeatedly."""
        return replace(self, source=materialize_source(self.source, label="comparing"))


def to_p_value_map(source: Source, provenance: Provenance | None, resolution: float = 0.0) -> PValueMap:
    """Return a stored image as a map. Reading it raises `BrightcliError` at a value outside [0, 1].

    Without `provenance` the map is another program's, and zeros that form its background are invalid.
    """
    remedy = InterfaceText("`brightcli subtract BEFORE AFTER`", "`subtract(before, after)`")

    def create_error(content: str) -> BrightcliError:
        return BrightcliError(t"not a p-value map: it holds {content}; make one with {remedy}", source.name)

    if source.dtype.kind != "f":
        raise create_error(f"{source.dtype} values, not fractions")
    has_background = provenance is None and _has_zero_background(source)

    def convert_block(_: Box, block: Block) -> Block:
        values = block.fill_invalid(1)
        low, high = float(values.min()), float(values.max())
        if low < 0 or high > 1:
            raise create_error(f"{low if low < 0 else high:g}, outside 0 to 1")
        valid = block.valid
        if has_background and low == 0:
            valid = values > 0 if valid is None else valid & (values > 0)
        values = values.astype(np.float32, copy=False)
        return Block(np.maximum(values, MIN_P_VALUE) if low < MIN_P_VALUE else values, valid)

    message = "the zeros reach the border, so they were read as the area outside a mask and not as p-values"
    return PValueMap(
        map_blocks(convert_block, source, channel_count=source.channel_count),
        provenance or Provenance(),
        warnings=(BrightcliWarning(message, source.name),) if has_background else (),
        resolution=resolution,
    )


def create_invalid_source(like: Source, channel_count: int = 1) -> Source:
    """Return a float32 image of the spatial shape of `like` that has no valid pixel."""

    def create_block(box: Box, _: Block) -> Block:
        return Block(np.ones((channel_count, *box.shape), np.float32), np.zeros((1, *box.shape), bool))

    return map_blocks(create_block, like, channel_count=channel_count)


def create_skipped_map(template: PValueMap, reason: BrightcliWarning) -> PValueMap:
    """Return a map like `template` with no valid pixel, for a frame that could not be analyzed."""
    source = create_invalid_source(template.source, template.source.channel_count)
    return PValueMap(source, template.provenance, warnings=(reason,))


def _has_zero_background(source: Source) -> bool:
    counter = _BorderZeroCounter(source.spatial_shape)
    scan_blocks(source, counter, label="reading the border")
    zero_count, border_count = counter.counts.tolist()
    return bool(zero_count >= MIN_BACKGROUND_BORDER_FRACTION * border_count > 0)


class _BorderZeroCounter(Consumer[list[int]]):
    """Counts the zeros on the faces of an image, and all values on them."""

    def __init__(self, spatial_shape: ShapeZYX) -> None:
        self.counts = np.zeros(2, np.int64)
        self._spatial_shape = spatial_shape

    def process_block(self, box: Box, block: Block, /, *others: Block) -> list[int]:
        values = block.fill_invalid(1)
        faces = [
            values[(slice(None),) * (axis + 1) + (index,)]
            for axis, size in enumerate(self._spatial_shape)
            for index, is_border in ((0, box.start[axis] == 0), (-1, box.stop[axis] == size))
            if size > 1 and is_border
        ]
        return [sum(int(np.count_nonzero(face == 0)) for face in faces), sum(face.size for face in faces)]

    def merge_result(self, result: list[int], /) -> None:
        self.counts += result
