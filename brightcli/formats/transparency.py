"""Alpha as a compared channel, so that a change in the transparency of a rendered image is a change."""

from collections.abc import Sequence

import numpy as np

from brightcli.blocks import Array, Block, Box, Consumer, Source, scan_blocks
from brightcli.formats.image import FrameSource, Image


def select_compared_frames(*images: Image) -> list[Sequence[Source]]:
    """Return the frames by which each of `images` is compared with the others.

    If an image has a pixel that is not opaque, and none has a georeference, the frames of every image have
    their colors premultiplied by alpha, so that invisible colors do not count, and alpha as an additional
    last channel. An image without alpha is opaque. Transparent pixels are then valid.

    Otherwise the result is each image's `frames`, in which fully transparent pixels are invalid.
    Images with alpha are read once to decide.
    """
    if any(image.georeference for image in images) or not any(map(_has_transparency, images)):
        return [image.frames for image in images]
    return [[_PremultipliedSource(frame, _has_alpha(image)) for frame in image.frames] for image in images]


def _has_alpha(image: Image) -> bool:
    return image.validity_source == "alpha"


def _get_opaque_value(data: Array) -> int:
    return 1 if data.dtype.kind == "f" else int(np.iinfo(data.dtype).max)


class _PremultipliedSource(Source):
    def __init__(self, frame: FrameSource, has_alpha: bool) -> None:
        super().__init__((frame.channel_count + 1, *frame.spatial_shape), frame.dtype, frame.name)
        self.has_alpha = True
        self._frame = frame
        self._has_alpha = has_alpha

    def read(self, box: Box) -> Block:
        frame = self._frame
        (colors, valid), alpha = frame.read_with_alpha(box) if self._has_alpha else (frame.read(box), None)
        opaque = _get_opaque_value(colors)
        data = np.empty((self.channel_count, *box.shape), self.dtype)
        data[:-1], data[-1] = colors, opaque
        if alpha is not None:
            opacity: Array = alpha.min(axis=0) / _get_opaque_value(alpha)
            premultiplied: Array = data * opacity
            data[:] = premultiplied if self.dtype.kind == "f" else np.rint(premultiplied)
        if valid is not None and len(valid) > 1:
            valid = np.concatenate([valid, np.logical_or.reduce(valid, keepdims=True)])
        return Block(data, valid)


class _TransparencyDetector(Consumer[bool]):
    has_transparency = False

    def __init__(self, frame: FrameSource) -> None:
        self.has_alpha = True
        self._frame = frame

    def process_block(self, box: Box, block: Block, /, *others: Block) -> bool:
        alpha = self._frame.read_alpha(box)
        return alpha is not None and bool(alpha.min() < _get_opaque_value(alpha))

    def merge_result(self, result: bool, /) -> None:
        self.has_transparency |= result


def _has_transparency(image: Image) -> bool:
    for frame in image.frames if _has_alpha(image) else ():
        detector = _TransparencyDetector(frame)
        scan_blocks(frame, detector, label="checking for transparency")
        if detector.has_transparency:
            return True
    return False
