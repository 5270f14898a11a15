"""BMP, GIF and WebP, decoded by `skimage.io` after the limits are checked from the header."""

import numpy as np
import skimage.io as skimage_io

from brightcli.blocks import Array
from brightcli.formats.base import ReadRequest
from brightcli.formats.drivers.pillow import PillowFile
from brightcli.formats.metadata import Metadata
from brightcli.formats.raster import Raster


def open_raster(request: ReadRequest) -> tuple[Raster, Metadata]:
    """Open a BMP, GIF or WebP file. The frames of an animation are time points."""
    pillow_file = PillowFile(request.path, "BMP", "GIF", "WEBP", keeps_indices=request.as_overlay)
    # `skimage.io.imread` takes no decoder options. It would discard the transparent color of a GIF and
    # every frame of a WebP after the first, and transpose a gray animation of three or four frames.
    if pillow_file.frame_count > 1 or pillow_file.has_transparent_color or pillow_file.mode == "P":
        return pillow_file.create_raster(), pillow_file.metadata

    def decode_pixels() -> Array:
        # With a path instead of a file, the suffix would select the decoder.
        with request.path.open("rb") as file:
            pixels: Array = skimage_io.imread(file)
        if pillow_file.stored_mode == "1":
            return np.where(pixels, np.uint8(255), np.uint8(0))
        has_gray_palette = (pillow_file.stored_mode, pillow_file.mode) == ("P", "L")
        return pixels[..., 0].copy() if has_gray_palette else pixels

    return pillow_file.create_raster(decode_pixels), pillow_file.metadata
