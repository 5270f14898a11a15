"""Header parsing and decoding with Pillow, for the drivers of formats that are decoded in memory."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from brightcli.blocks import Array
from brightcli.formats.errors import INVALID_HEADER_MESSAGE, UnreadableFileError
from brightcli.formats.limits import require_memory
from brightcli.formats.metadata import FormatHeader, Metadata
from brightcli.formats.raster import (
    ORIENTATION_TAG,
    Raster,
    apply_orientation,
    create_in_memory_raster,
    is_gray,
)
from brightcli.structures import internal_dataclass

# The capacity of a JPEG marker segment.
_MAX_EXIF_BYTES = 65533


@internal_dataclass
class PillowHeader(FormatHeader):
    """The ICC profile and the EXIF data, without Orientation, that a JPEG output keeps."""

    icc_profile: bytes | None = None
    exif: bytes = b""


class PillowFile:
    """A file whose header Pillow has parsed. `pillow_formats` are the Pillow plugins that may open it.

    Attributes:
        metadata: The metadata, with a `PillowHeader`.
        frame_count: The length of the animation, or 1.
        stored_mode: The Pillow mode of the first frame.
        mode: The mode of the decoded pixels: "F", "L", "LA", "RGB", "RGBA", or "P" if `keeps_indices`.
        has_transparent_color: Whether one palette entry or color is transparent.
    """

    def __init__(
        self, path: Path, *pillow_formats: str, first_frame_only: bool = False, keeps_indices: bool = False
    ) -> None:
        self._path = path
        self._pillow_formats = pillow_formats
        with self._open() as image:
            # The default image of an APNG is for decoders that do not support animation.
            self._first_frame_index = int(image.info.get("default_image", False))
            stored_count: int = 1 if first_frame_only else getattr(image, "n_frames", 1)
            self.frame_count = stored_count - self._first_frame_index
            self._width, self._height = image.size
            # Pillow may decode pixels to provide a palette, so check the size of one channel first.
            require_memory(self.frame_count * self._height * self._width)
            self.stored_mode: str = image.mode
            self.has_transparent_color = "transparency" in image.info
            exif = image.getexif()
            self._orientation = None
            # Pillow applies the orientation of a TIFF itself.
            if image.format != "TIFF" and ORIENTATION_TAG in exif:
                self._orientation = exif.pop(ORIENTATION_TAG)
            icc_profile = None if image.mode == "CMYK" else image.info.get("icc_profile")
            self.metadata = Metadata(header=PillowHeader(icc_profile, _serialize_exif(exif)))
            # The frames of an animation are composited, so only their colors are defined.
            is_indexed = keeps_indices and image.mode == "P" and self.frame_count == 1
            self.mode = "P" if is_indexed else _select_mode(image, self.frame_count)

    def create_raster(self, decode: Callable[[], Array] | None = None) -> Raster:
        """Return the oriented raster. `decode` replaces `decode_frames`, and must return the same values.

        Raises:
            UnreadableFileError: The shape in the header exceeds the memory limit.
        """
        shape = (self.frame_count, self._height, self._width, len(self.mode))
        dtype = np.float32 if self.mode == "F" else np.uint8
        has_alpha = self.mode.endswith("A")
        raster = create_in_memory_raster("TYXS", shape, dtype, decode or self.decode_frames, has_alpha)
        return apply_orientation(raster, self._orientation)

    def decode_frames(self) -> Array:
        """Return all frames in `mode`, without the orientation. Axes of length 1 may be omitted."""
        frames: list[Array] = []
        with self._open() as image:
            for frame_index in range(self.frame_count):
                image.seek(self._first_frame_index + frame_index)
                frames.append(np.asarray(image if image.mode == self.mode else image.convert(self.mode)))
        return frames[0] if self.frame_count == 1 else np.stack(frames)

    def _open(self) -> Any:
        # `create_raster` enforces the memory limit instead of Pillow's much lower one, which has no
        # per-call override. `configure_libraries` cannot set this without importing Pillow on every run.
        PIL.Image.MAX_IMAGE_PIXELS = None
        try:
            return PIL.Image.open(self._path, formats=self._pillow_formats)
        except PIL.UnidentifiedImageError as error:
            raise UnreadableFileError(INVALID_HEADER_MESSAGE) from error


def _serialize_exif(exif: PIL.Image.Exif) -> bytes:
    with suppress(Exception):  # malformed maker notes must not make the pixels unreadable
        if exif and len(content := exif.tobytes()) <= _MAX_EXIF_BYTES:
            return bytes(content)
    return b""


def _select_mode(image: Any, frame_count: int) -> str:
    """Return the mode with the fewest channels that represents the displayed colors."""
    if image.mode == "F":
        return "F"
    alpha_suffix = "A" if image.has_transparency_data else ""
    return ("L" if _is_grayscale(image, frame_count) else "RGB") + alpha_suffix


def _is_grayscale(image: Any, frame_count: int) -> bool:
    if image.mode == "P":
        if not is_gray(np.reshape(image.getpalette(), (-1, 3))):
            return False
    elif image.mode not in ("1", "L", "LA"):
        return False
    # Each frame of a GIF may have its own palette.
    for frame_index in range(1, frame_count if image.format == "GIF" else 1):
        image.seek(frame_index)
        if not is_gray(np.asarray(image.convert("RGB")).reshape(-1, 3)):
            return False
    return True
