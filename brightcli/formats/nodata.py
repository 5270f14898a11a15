"""The selection of an output's nodata value, and its substitution for invalid pixels."""

import math

import numpy as np

from brightcli.blocks import Array, Block, Box, Consumer, scan_blocks
from brightcli.formats.image import Image
from brightcli.formats.output_spec import OutputSpec
from brightcli.formats.raster import cast_nodata

# GDAL treats floats within a few units in the last place of the nodata value as nodata.
_FLOAT_RELATIVE_MARGIN = 2e-6


def select_nodata(spec: OutputSpec) -> float | None:
    """Return the value that represents invalid pixels in the output.

    None means that the output needs no such value, uses alpha or a mask, or cannot mark invalid pixels.
    An integer output may require a pass over `spec.like` to find whether it has invalid pixels.
    """
    if spec.kind != "image":
        return math.nan if spec.kind in ("map", "difference") else None
    like, dtype = spec.like, spec.dtype
    inherited = cast_nodata(like.nodata, dtype)
    can_record = dtype.kind in spec.capabilities.nodata_kinds
    if dtype.kind == "f":
        return (
            float(inherited) if inherited is not None and can_record and like.dtype.kind == "f" else math.nan
        )
    # A lossless format preserves the value even without recording it, so the user can specify it again.
    can_specify_again = like.metadata.is_nodata_overridden and not spec.driver.is_lossy
    if inherited is not None and (can_record or can_specify_again):
        return int(inherited)
    if not can_record or _should_use_validity_mask(spec) or not _has_invalid_pixels(like):
        return None
    limits = np.iinfo(dtype)
    return limits.max if (like.nodata or 0) > limits.max else limits.min


def fill_nodata(block: Block, nodata: float) -> Array:
    """Return the data of `block` with `nodata` at exactly the invalid pixels.

    A valid pixel that would be read as `nodata` is moved to the nearest value that would not.
    """
    data = block.data
    if not math.isnan(nodata):
        if data.dtype.kind == "f":
            margin = max(abs(nodata) * _FLOAT_RELATIVE_MARGIN, float(np.finfo(data.dtype).tiny))
            replacement = nodata - math.copysign(margin, nodata)
            with np.errstate(over="ignore", invalid="ignore"):
                collides = np.abs(data - nodata) < margin
        else:
            replacement = nodata - 1 if nodata == np.iinfo(data.dtype).max else nodata + 1
            collides = data == nodata
        if collides.any():
            data = np.where(collides, data.dtype.type(replacement), data)
    return Block(data, block.valid).fill_invalid(nodata)


def _should_use_validity_mask(spec: OutputSpec) -> bool:
    if spec.capabilities.validity_mask == "if_input_has_one":
        return spec.is_2d and spec.like.validity_source is not None
    return spec.capabilities.validity_mask == "always"


class _InvalidPixelDetector(Consumer[bool]):
    has_invalid_pixels = False

    def process_block(self, box: Box, block: Block, /, *others: Block) -> bool:
        return block.valid is not None

    def merge_result(self, result: bool, /) -> None:
        self.has_invalid_pixels |= result


def _has_invalid_pixels(image: Image) -> bool:
    has_validity_rule = image.validity_source or image.nodata is not None or image.metadata.infers_fill
    if image.dtype.kind != "f" and not has_validity_rule:
        return False
    detector = _InvalidPixelDetector()
    for frame in image.frames:
        scan_blocks(frame, detector, label="checking for invalid pixels")
        if detector.has_invalid_pixels:
            return True
    return False
