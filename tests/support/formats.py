"""Test images, and helpers that read and write files through `brightcli.formats`."""

import numpy as np

from brightcli import formats
from brightcli.blocks import ArraySource, collect_blocks, scan_blocks


def generate_noise(shape, dtype="uint8", seed=0):
    """Return normal noise for a float type, and uniform noise over the full range for an integer type."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.normal(100, 30, shape).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def read_frames(path, **options):
    """Return the data and the validity mask of a file, both with axes (T, C, Z, Y, X)."""
    with formats.open_image(path, **options) as image:
        blocks = [collect_blocks(frame) for frame in image.frames]
    masks = [np.broadcast_to(True if valid is None else valid, data.shape) for data, valid in blocks]
    return np.stack([block.data for block in blocks]), np.stack(masks)


def read_plane(path, **options):
    """Return a 2-D image with axes (Y, X) or (Y, X, C)."""
    data = np.moveaxis(read_frames(path, **options)[0][0, :, 0], 0, -1)
    return data[..., 0] if data.shape[-1] == 1 else data


def read_invalid_mask(path, **options):
    """Return, with axes (Y, X), where any channel of a 2-D image is invalid."""
    return ~read_frames(path, **options)[1][0, :, 0].all(axis=0)


def write_image(path, like_path, kind="image", data=None, valid=None, open_options=None, **options):
    """Write `data` with axes (T, C, Z, Y, X), or a copy of the input, through a temporary path."""
    temporary_path = path.with_name("part.tmp")
    with formats.open_image(like_path, **(open_options or {})) as like:
        sources = like.frames
        if data is not None:
            masks = [None] * len(data) if valid is None else valid
            sources = list(map(ArraySource, data, masks, strict=True))
            options = {
                "dtype": data.dtype,
                "channel_count": data.shape[1],
                "frame_count": len(data),
            } | options
        with formats.create_image(temporary_path, path, kind, like, **options) as output:
            for frame_index, source in enumerate(sources):
                scan_blocks(source, output.get_frame_consumer(frame_index))
    return temporary_path.replace(path)


def save_geotiff(path, data, *, mask=None, **profile):
    """Save `data` with axes (C, Y, X) through GDAL, by default on a 30 m UTM grid."""
    import rasterio

    defaults = {"driver": "GTiff", "crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)}
    dimensions = dict(zip(("count", "height", "width"), data.shape, strict=True))
    with rasterio.open(path, "w", dtype=data.dtype, **dimensions, **defaults | profile) as file:
        file.write(data)
        if mask is not None:
            file.write_mask(mask)
    return path
