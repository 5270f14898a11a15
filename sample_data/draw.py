"""Draw the sample images: `python sample_data/draw.py [DIRECTORY]`. The same seeds give the same pixels.

Outside its ground-truth mask, each pair shows one scene, with two intensity mappings and independent noise.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.random import Generator, default_rng
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

Array = NDArray[Any]
Truth = dict[str, Any]


def generate_texture(rng: Generator, shape: tuple[int, ...], sigma: float | tuple[float, ...]) -> Array:
    """Return Gaussian-filtered noise with zero mean and unit variance."""
    field = ndimage.gaussian_filter(rng.normal(size=shape), sigma)
    return (field - field.mean()) / field.std()


def smooth_mask(mask: Array, sigma: float = 0.7) -> Array:
    return ndimage.gaussian_filter(mask.astype(float), sigma)


def save_rgb(path: Path, rng: Generator, scene: Array, noise: float) -> None:
    pixels = np.rint(scene + rng.normal(0, noise, scene.shape)).clip(0, 255)
    Image.fromarray(pixels.astype(np.uint8)).save(path, optimize=True)


def save_tiff(path: Path, pixels: Array, axes: str, pixel_size: float, **metadata: Any) -> None:
    tifffile.imwrite(
        path,
        pixels if pixels.dtype == np.uint8 else np.rint(pixels).astype(np.uint16),
        imagej=True,
        resolution=(1 / pixel_size, 1 / pixel_size),
        metadata={"axes": axes, **metadata},
        compression="zlib",
        predictor=True,
    )


def measure_truth(changed: Array) -> Truth:
    regions = ndimage.label(changed, np.ones((3,) * changed.ndim))[1]
    return {"changed_pixels": int(changed.sum()), "regions": int(regions)}


def draw_cells(rng: Generator, side: int, cell_count: int) -> list[Array]:
    """Return an image for each of `cell_count` separate cells: a bright nucleus in dimmer cytoplasm."""
    y, x = np.indices((side, side))
    ripple, grain, fibers = (generate_texture(rng, (side, side), size) for size in (6, 1.3, 2))
    centers: list[Array] = []
    while len(centers) < cell_count:
        center = rng.uniform(20, side - 20, 2)
        if all(np.hypot(*(center - other)) > 44 for other in centers):
            centers.append(center)
    cell_images = []
    for row, column in centers:
        rotated = ((x - column) + 1j * (y - row)) * np.exp(1j * rng.uniform(0, np.pi))
        stretch = rng.uniform(1.05, 1.3)
        radius = np.hypot(rotated.real / stretch, rotated.imag * stretch) / rng.uniform(12, 16)
        body = (radius + 0.09 * ripple < 1) * (1.15 - 0.6 * radius) * (1 + 0.13 * fibers)
        cell_images.append(
            rng.uniform(0.6, 1)
            * (0.42 * smooth_mask(body) + 0.5 * smooth_mask(radius < 0.45) * (1 + 0.15 * grain))
        )
    return cell_images


def write_cells(directory: Path) -> Truth:
    rng = default_rng(1)
    cell_images = draw_cells(rng, 384, 40)
    added_cells, removed_cells, static_scene = (
        sum(cell_images[:3]),
        sum(cell_images[3:5]),
        sum(cell_images[5:]),
    )
    static_scene = static_scene + 0.05 + 0.006 * generate_texture(rng, (384, 384), 25)
    changed = added_cells + removed_cells > 0.03
    before = 3000 * (static_scene + removed_cells * changed)
    after = 4400 * (static_scene + added_cells * changed) ** 0.6
    for name, photons in (("before", before), ("after", after)):
        save_tiff(directory / f"cells_{name}.tif", 100 + rng.poisson(photons), "YX", 0.65, unit="um")
    Image.fromarray(changed * np.uint8(255)).save(directory / "cells_truth.png")
    return measure_truth(changed)


def write_fields(directory: Path) -> Truth:
    rng = default_rng(2)
    shape = (320, 400)
    y, x = np.indices(shape)
    rotated = (x + 1j * y) * np.exp(0.2j)
    u, v = rotated.real, rotated.imag
    band = np.digitize(v, [70, 135, 200, 275, 335])
    plot = band * 20 + ((u + 100 + 37 * band) // (70 + band % 3 * 22)).astype(int)
    crops = np.array([(88, 122, 62), (122, 146, 76), (186, 168, 108), (134, 108, 80), (70, 104, 60)])
    colors = crops[rng.integers(0, len(crops), 140)] + rng.normal(0, 5, (140, 3))
    furrows = np.sin(np.where(plot % 2, u, v) * 1.3) * rng.uniform(0, 0.05, 140)[plot]
    scene = colors[plot] * (1 + furrows + 0.03 * generate_texture(rng, shape, 7))[..., None]

    def fill_mask(image: Array, mask: Array, color: Any, shade: Any = 1.0) -> None:
        image += smooth_mask(mask, 0.5)[..., None] * (np.multiply.outer(shade, color) - image)

    leaves = generate_texture(rng, shape, 1.4)
    hedges = ndimage.morphological_gradient(plot, 3) > 0
    wood = np.hypot(x - 345, y - 40) + 9 * generate_texture(rng, shape, 9) < 62
    fill_mask(scene, smooth_mask(hedges, 1.2) + 0.12 * leaves > 0.5, (52, 80, 48), 1 + 0.12 * leaves)
    fill_mask(scene, wood, (44, 76, 46), 1 + 0.2 * leaves)
    river = abs(x - 48 - 20 * np.sin(y / 42) - 0.06 * y)
    fill_mask(scene, river + leaves < 11, (56, 88, 54), 1 + 0.15 * leaves)
    fill_mask(scene, river < 6, (62, 96, 118))
    fill_mask(scene, (abs(v - 200) < 3.5) | ((abs(u - 190) < 2.5) & (v > 200)), (158, 156, 150))

    def draw_building(
        image: Array, east: float, south: float, length: float, depth: float, roof: Any
    ) -> Array:
        walls = (abs(u - east) < length / 2) & (abs(v - south) < depth / 2)
        shadow = np.roll(walls, (2, 2), (0, 1))
        fill_mask(image, shadow, (34, 42, 40))
        fill_mask(image, walls, roof, np.where(v < south, 1.0, 0.82))
        return walls | shadow

    tile, slate, steel = (186, 96, 72), (124, 128, 140), (214, 216, 220)
    for house in [
        (92, 186, 18, 12, tile),
        (120, 185, 14, 12, slate),
        (150, 216, 20, 13, tile),
        (172, 184, 24, 14, steel),
        (206, 218, 14, 14, slate),
        (105, 215, 15, 11, tile),
    ]:
        draw_building(scene, *house)
    built_scene, changed = scene.copy(), np.zeros(shape, bool)
    for house in [
        (285, 228, 52, 28, steel),
        (240, 182, 22, 15, tile),
        (282, 183, 18, 14, tile),
        (168, 300, 22, 30, slate),
        (140, 105, 30, 16, steel),
    ]:
        changed |= draw_building(built_scene, *house)
    after_scene = np.where(changed[..., None], built_scene, scene) / 255
    save_rgb(directory / "fields_before.png", rng, scene, 2)
    save_rgb(
        directory / "fields_after.png",
        rng,
        after_scene ** (0.75, 0.85, 1.0) * (240, 228, 205) + (8, 10, 22),
        2,
    )
    Image.fromarray(changed * np.uint8(255)).save(directory / "fields_truth.png")
    return measure_truth(changed)


def write_head(directory: Path) -> Truth:
    rng = default_rng(3)
    shape, voxel = (28, 104, 88), (4, 2, 2)
    z, y, x = ((np.indices(shape).T - (np.array(shape) - 1) / 2) * voxel).T

    def compute_ellipsoid_radius(center: tuple[float, ...], radii: tuple[float, ...]) -> Array:
        return np.sqrt(
            sum(((axis - middle) / r) ** 2 for axis, middle, r in zip((z, y, x), center, radii, strict=True))
        )

    radius = compute_ellipsoid_radius((-8, 0, 0), (76, 97, 79))
    folds = abs(generate_texture(rng, shape, (1.5, 2.4, 2.4)))
    ventricles = (
        np.hypot(compute_ellipsoid_radius((-4, 0, 0), (16, 32, np.inf)), (abs(x) - 7 - y**2 / 110) / 5.5) < 1
    )
    midline = (abs(x) < 2) & ((abs(y) > 36) | (z > 16))
    tissues = [
        (radius > 1, 0),
        (radius > 0.945, 150),  # scalp
        (radius > 0.88, 22),  # skull
        ((radius > 0.85) | ventricles | midline | ((radius > 0.66) & (folds < 0.17)), 35),  # fluid
        ((radius > 0.8) | ((radius > 0.6) & (folds < 0.65)), 135),  # gray matter
    ]
    scene = ndimage.gaussian_filter(np.select(*zip(*tissues, strict=True), 100.0), (0.3, 0.6, 0.6))
    scene += 85 * smooth_mask(
        compute_ellipsoid_radius((6, 26, 27), (6, 7, 6)) < 1, 0.5
    )  # an old lesion, in both scans
    lesions = [((6, -20, -28), (9, 11, 8)), ((-18, 24, -24), (7, 7, 7)), ((18, -8, 22), (6, 6, 6))]
    changed = np.any([compute_ellipsoid_radius(*lesion) < 1 for lesion in lesions], axis=0)
    after_scene = np.where(changed, 135 + 65 * smooth_mask(changed, 0.6), scene)
    for name, signal in (("before", scene), ("after", 235 * (after_scene / 200) ** 1.2)):
        magnitude = np.hypot(signal + rng.normal(0, 3, shape), rng.normal(0, 3, shape))
        save_tiff(directory / f"head_{name}.tif", magnitude, "ZYX", 2, unit="mm", spacing=4)
    save_tiff(directory / "head_truth.tif", changed * np.uint8(255), "ZYX", 2, unit="mm", spacing=4)
    return measure_truth(changed) | {"changed_mm3": int(changed.sum() * np.prod(voxel))}


def write_bleaching(directory: Path) -> Truth:
    rng = default_rng(4)
    scene = 3000 * (0.03 + sum(draw_cells(rng, 128, 5)))
    remaining_fractions = np.round(0.85 ** np.arange(8), 4)
    frames = 100 + rng.poisson(remaining_fractions[:, None, None] * scene)
    save_tiff(directory / "bleaching.tif", frames, "TYX", 0.65, unit="um", finterval=30)
    return {"signal_left": remaining_fractions.tolist(), "camera_offset": 100}


def draw_board(is_defective: bool) -> Array:
    scale, green, copper, solder = 4, (18, 84, 52), (62, 152, 88), (198, 200, 196)
    image = Image.new("RGB", (240 * scale, 160 * scale), green)
    canvas = ImageDraw.Draw(image)

    def draw_box(x: float, y: float, width: float, height: float, color: tuple[int, int, int]) -> None:
        canvas.rectangle([scale * coordinate for coordinate in (x, y, x + width, y + height)], color)

    def draw_track(*points: tuple[float, float]) -> None:
        canvas.line([(scale * x, scale * y) for x, y in points], copper, 3 * scale, "curve")

    def draw_pad(x: float, y: float, radius: float) -> None:
        canvas.circle((scale * x, scale * y), scale * radius, (208, 172, 84))
        canvas.circle((scale * x, scale * y), scale * radius / 2, (24, 26, 24))

    for pin in range(6):
        y, far = 55 + 10 * pin, 30 + 20 * pin
        draw_track((16, far), (40, far), (40 + abs(far - y), y), (95, y))
        draw_track((140, y), (158, y), (158 + abs(far - y), far), (226, far))
        draw_pad(16, far, 5)
        draw_pad(226, far, 4)
        for x in (86, 136):
            draw_box(x, y - 2.5, 13, 5, solder)
        for x in (191, 205):
            draw_box(x, far - 4, 6, 8, solder)
        if not (is_defective and pin == 1):  # a missing resistor
            draw_box(195, far - 4, 12, 8, (40, 38, 40) if pin % 3 else (170, 124, 76))
    draw_box(96, 48, 43, 64, (34, 34, 38))
    canvas.circle((103 * scale, 55 * scale), 2 * scale, (84, 84, 90))
    for x in (75, 118, 160):
        draw_track((x, 14), (x, 28), (x - 8, 36))
        draw_pad(x, 14, 4)
        draw_pad(x - 8, 36, 3)
    draw_track((60, 144), (175, 144))
    draw_pad(60, 144, 4)
    draw_pad(175, 144, 4)
    if is_defective:
        canvas.ellipse([scale * coordinate for coordinate in (86, 85, 94, 95)], solder)  # a solder bridge
        draw_box(110, 141, 9, 6, green)  # a broken track
    return np.asarray(image.reduce(scale), float)


def write_boards(directory: Path) -> Truth:
    rng = default_rng(5)
    good, defective = draw_board(False), draw_board(True)
    (directory / "boards").mkdir(exist_ok=True)
    save_rgb(directory / "board_template.png", rng, good, 1.5)
    for board_number, (gain, gamma) in enumerate([(1.0, 0.9), (0.85, 1.0), (1.1, 1.05), (0.95, 0.8)], 1):
        exposed_board = 255 * gain * ((defective if board_number == 3 else good) / 255) ** gamma
        save_rgb(directory / "boards" / f"board_{board_number}.png", rng, exposed_board, 1.5)
    changed = (good != defective).any(axis=2)
    Image.fromarray(changed * np.uint8(255)).save(directory / "board_3_truth.png")
    return measure_truth(changed) | {"faulty": "board_3.png"}


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    output_directory.mkdir(parents=True, exist_ok=True)
    writers = {
        "cells": write_cells,
        "fields": write_fields,
        "head": write_head,
        "bleaching": write_bleaching,
        "boards": write_boards,
    }
    truth = {name: write_sample(output_directory) for name, write_sample in writers.items()}
    (output_directory / "truth.json").write_text(json.dumps(truth, indent=2) + "\n")
