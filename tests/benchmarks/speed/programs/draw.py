"""Generate benchmark inputs in the current directory: `draw.py KIND SIDE COUNT`.

AFTER is BEFORE's scene under a gamma curve, with independent noise and patches of change in 2% of it.
COUNT is the number of files, planes or bands, for the kinds that have no fixed number.
"""

import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage

NAMES = ("before", "after")
STRIP_ROWS = 64
TEXTURE_SIDE = 1021
PATCH_SPACING = 200


@cache
def generate_texture():
    """Return a periodic texture in 0..1, with edges and fine detail."""
    noise = np.random.default_rng(0).normal(size=(2, TEXTURE_SIDE, TEXTURE_SIDE))
    coarse, fine = (ndimage.gaussian_filter(*pair, mode="wrap") for pair in zip(noise, (12, 2), strict=True))
    return (0.5 + 0.3 * np.tanh(2 * coarse / coarse.std()) + 0.2 * np.tanh(fine / fine.std())).astype("f4")


def simulate_pair(scene, changed, rng):
    """Return BEFORE and AFTER for `scene`, which is brighter in AFTER where `changed`."""
    after_scene = 0.9 * (scene + np.float32(0.2) * changed) ** 0.8
    return [image + 0.008 * rng.standard_normal(image.shape, "f4") for image in (scene, after_scene)]


def generate_strips(side, seed, single_change=False):
    """Yield strips of BEFORE and AFTER, in 0..1. The changed pixels are the same for every seed."""
    rng = np.random.default_rng(seed)
    spacing = min(PATCH_SPACING, side // 2)
    x = np.arange(side)
    for top in range(0, side, STRIP_ROWS):
        y = np.arange(top, min(top + STRIP_ROWS, side))[:, None]
        scene = generate_texture()[(y[:, 0] + 7 * seed) % TEXTURE_SIDE][:, x % TEXTURE_SIDE]
        scene = (
            0.15 + 0.5 * scene + (0.05 * np.sin(x / 700)).astype("f4") + (0.05 * np.sin(y / 900)).astype("f4")
        )
        changed = (abs(y % spacing - spacing / 2) < 0.07 * spacing) & (
            abs(x % spacing - spacing / 2) < 0.07 * spacing
        )
        if single_change:
            changed &= (y < spacing) & (x < spacing)
        yield simulate_pair(scene, changed, rng)


def generate_planes(side, seeds):
    """Return BEFORE and AFTER as [2, len(seeds), Y, X]."""
    return np.stack([np.concatenate(list(generate_strips(side, seed)), axis=1) for seed in seeds], axis=1)


def convert_to_uint16(images):
    return (np.asarray(images) * 40000).astype(np.uint16)


def convert_to_rgb(image):
    return (np.moveaxis(image, 0, -1) * 255).astype(np.uint8)


def draw_uint16(side, single_change=False):
    files = [
        tifffile.memmap(f"{name}.tif", shape=(side, side), dtype="u2", rowsperstrip=STRIP_ROWS)
        for name in NAMES
    ]
    for index, pair in enumerate(generate_strips(side, 0, single_change)):
        for file, strip in zip(files, convert_to_uint16(pair), strict=True):
            file[index * STRIP_ROWS :][:STRIP_ROWS] = strip
    for file in files:
        file.flush()


def draw_batch(side, count):
    for name in NAMES:
        Path(name).mkdir()
    for index in range(count):
        for name, (image,) in zip(NAMES, convert_to_uint16(generate_planes(side, [index])), strict=True):
            tifffile.imwrite(f"{name}/{index}.tif", image)


def draw_extras(side):
    y, x = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    tifffile.imwrite("mask.tif", (np.hypot(y, x) < 1) * np.uint8(255))
    tifffile.imwrite("weights.tif", np.exp(-y * y - x * x).astype(np.float32))


def draw_series(side):
    frames = generate_planes(side, [0])[0] * 0.9 ** np.arange(8)[:, None, None]
    frames += np.random.default_rng(1).normal(0, 0.002, frames.shape)
    tifffile.imwrite("series.tif", convert_to_uint16(frames), imagej=True, metadata={"axes": "TYX"})


def draw_exposures(side, count):
    """Write `count` images of one scene, with different gains."""
    Path("exposures").mkdir()
    rng = np.random.default_rng(1)
    scene = generate_planes(side, [0])[0, 0]
    for index in range(count):
        image = scene * rng.uniform(0.7, 1.3) + rng.normal(0, 0.008, scene.shape)
        save_tiff(f"exposures/{index}", convert_to_uint16(image))


def draw_volume(side, depth):
    """Write a pair with a 3-D texture, and balls of change at random positions in 2% of it."""
    rng = np.random.default_rng(0)
    shape = (depth, side, side)
    coarse, fine = (
        ndimage.gaussian_filter(rng.standard_normal(shape, "f4"), sigma, mode="wrap") for sigma in (8, 2)
    )
    scene = 0.4 + 0.15 * np.tanh(2 * coarse / coarse.std()) + 0.1 * np.tanh(fine / fine.std())
    changed = np.zeros(shape, bool)
    z, y, x = np.ogrid[:depth, :side, :side]
    while changed.mean() < 0.02:
        center_z, center_y, center_x = rng.integers(shape)
        radius = rng.uniform(0.5, 1) * max(side / 16, 6)
        changed |= (y - center_y) ** 2 + (x - center_x) ** 2 < radius**2 - (z - center_z) ** 2
    for name, image in zip(NAMES, convert_to_uint16(simulate_pair(scene, changed, rng)), strict=True):
        save_tiff(name, image, metadata={"axes": "ZYX"})


def draw_spectral(side, band_count):
    """Write a pair whose bands mix six planes with smooth spectra, and have independent noise."""
    rng = np.random.default_rng(0)
    spectra = np.exp(-((np.linspace(0, 5, band_count)[:, None] - np.arange(6)) ** 2))
    spectra /= spectra.sum(axis=1, keepdims=True)
    for name, planes in zip(NAMES, generate_planes(side, range(1, 7)), strict=True):
        bands = np.tensordot(spectra, planes, 1)
        save_bands(name, bands + rng.normal(0, 0.008, bands.shape))


def draw_variant(side, transform):
    """Write the uint16 pair that `transform` computes from the usual BEFORE and AFTER."""
    for name, image in zip(NAMES, transform(*generate_planes(side, [0])[:, 0]), strict=True):
        save_tiff(name, convert_to_uint16(image), metadata={"axes": "TYX"[-image.ndim :]})


def reshape_to_column(before, after):
    return before.reshape(-1, 1), after.reshape(-1, 1)


def move_after(before, after):
    """Rotate AFTER by half a degree about its first pixel, and shift it by a fractional offset."""
    cosine, sine = np.cos(np.radians(0.5)), np.sin(np.radians(0.5))
    return before, ndimage.affine_transform(
        after, [[cosine, -sine], [sine, cosine]], (3.4, -5.7), mode="mirror"
    )


def repeat_after(before, after):
    return before, after + np.random.default_rng(1).normal(0, 0.004, (4, *after.shape))


def paste_patch(before, after):
    """Replace AFTER by a copy of BEFORE that differs only in one square."""
    patch = (slice(len(before) // 2, len(before) // 2 + len(before) // 16),) * 2
    edited = before.copy()
    edited[patch] = after[patch]
    return before, edited


def draw_georeferenced(side, after_crs):
    """Write BEFORE with 10 m pixels in UTM zone 32, and AFTER with 11 m pixels in `after_crs`."""
    import rasterio
    from rasterio import warp

    before, after = convert_to_uint16(generate_planes(side, [0]))
    crs, transform = "EPSG:32632", rasterio.Affine(10, 0, 700000, 0, -10, 5300000)
    after, after_transform = warp.reproject(
        after,
        src_crs=crs,
        src_transform=transform,
        dst_crs=after_crs,
        dst_resolution=11,
        dst_nodata=0,
        resampling=warp.Resampling.cubic,
    )
    for name, image, grid in (
        ("before", before, {"crs": crs, "transform": transform}),
        ("after", after, {"crs": after_crs, "transform": after_transform}),
    ):
        _, height, width = image.shape
        with rasterio.open(
            f"{name}.tif", "w", "GTiff", width, height, 1, dtype="uint16", nodata=0, **grid
        ) as file:
            file.write(image)


def save_tiff(name, image, **options):
    tifffile.imwrite(f"{name}.tif", image, photometric="minisblack", **options)


def save_bands(name, image):
    save_tiff(
        name, np.moveaxis(convert_to_uint16(image), 0, -1), planarconfig="contig", rowsperstrip=STRIP_ROWS
    )


def save_rgb(path, image):
    Image.fromarray(convert_to_rgb(image)).save(path, quality=92)


def save_nifti(name, image):
    import nibabel

    nibabel.Nifti1Image(convert_to_uint16(image).T, np.eye(4)).to_filename(f"{name}.nii.gz")


def main(kind, side, count):
    generators = {
        "uint16": draw_uint16,
        "sparse": partial(draw_uint16, single_change=True),
        "extras": draw_extras,
        "series": draw_series,
        "batch": partial(draw_batch, count=count),
        "exposures": partial(draw_exposures, count=count),
        "volume": partial(draw_volume, depth=count),
        "spectral": partial(draw_spectral, band_count=count),
        "column": partial(draw_variant, transform=reshape_to_column),
        "misaligned": partial(draw_variant, transform=move_after),
        "frames": partial(draw_variant, transform=repeat_after),
        "edited": partial(draw_variant, transform=paste_patch),
        "regridded": partial(draw_georeferenced, after_crs="EPSG:32632"),
        "reprojected": partial(draw_georeferenced, after_crs="EPSG:32633"),
    }
    if kind in generators:
        return generators[kind](side)
    plane_count, save = {
        "float32": (1, lambda name, image: save_tiff(name, image[0])),
        "tiles": (
            1,
            lambda name, image: save_tiff(
                name, convert_to_uint16(image[0]), tile=(256, 256), compression="zlib"
            ),
        ),
        "bands4": (4, save_bands),
        "bands6": (6, save_bands),
        "rgb": (
            3,
            lambda name, image: tifffile.imwrite(
                f"{name}.tif", convert_to_rgb(image), rowsperstrip=STRIP_ROWS
            ),
        ),
        "png": (3, lambda name, image: save_rgb(f"{name}.png", image)),
        "jpeg": (3, lambda name, image: save_rgb(f"{name}.jpg", image)),
        "nifti": (side, save_nifti),
    }[kind]
    for name, image in zip(NAMES, generate_planes(side, range(1, plane_count + 1)), strict=True):
        save(name, image)


main(sys.argv[1], *map(int, sys.argv[2:]))
