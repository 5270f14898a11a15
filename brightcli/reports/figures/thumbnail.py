"""Thumbnails for the HTML batch report, rendered without matplotlib."""

import io

import numpy as np

from brightcli.blocks import Source
from brightcli.reports.figures.colors import OUTLINE_COLOR, ContrastStretch
from brightcli.reports.figures.view import SliceView, find_most_significant_slice, find_peak_slices


def render_thumbnail(
    image: Source, mask: Source | None = None, *, is_map: bool = False, size: int = 192
) -> bytes:
    """Return a PNG of one slice of `image`.

    Of a volume, this is the slice with the largest area of `mask`, or else with the most significant pixels
    of a map, or else the central slice.

    Args:
        image: The image to display.
        mask: Its nonzero pixels are outlined. It has the spatial shape of `image`.
        is_map: Whether `image` holds p-values rather than intensities.
        size: The maximum width and height, in pixels.
    """
    from PIL import Image

    if mask is not None:
        z = find_peak_slices(mask, 1)[0]
    else:
        z = find_most_significant_slice(image) if is_map else image.spatial_shape[0] // 2
    view = SliceView.from_slice(image.spatial_shape, z, size)
    rgb = view.render_p_values(image) if is_map else view.render_image(image, ContrastStretch.fit(image))
    if mask is not None:
        from skimage.segmentation import find_boundaries

        # The padding gives a mask that covers the full image a boundary too.
        flagged = np.pad(view.downsample(mask, "max")[0] > 0, 1)
        rgb[find_boundaries(flagged, connectivity=2, mode="thick")[1:-1, 1:-1]] = OUTLINE_COLOR
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "png")
    return buffer.getvalue()
