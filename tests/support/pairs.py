"""Seeded synthetic pairs with ground truth."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

SIDE = 512


@dataclass(frozen=True)
class Condition:
    """The acquisition model of a pair. `noise` is the standard deviation of each image, on an 8-bit scale."""

    noise: float = 2.0
    noise_blur_sigma: float = 0.0
    mapping: str = "linear"
    scene: str = "texture"
    dtype: str = "uint8"
    channel_count: int = 1
    plane_count: int = 1
    jpeg_quality: int = 0
    hot_pixels: bool = False
    background_fraction: float = 0.0


CONDITIONS = {
    "noise 0.5": Condition(noise=0.5),
    "noise 2": Condition(),
    "noise 8": Condition(noise=8),
    "Poisson stars": Condition(scene="stars", dtype="uint16"),
    "speckle": Condition(scene="speckle", dtype="float32"),
    "noise blurred 0.7": Condition(noise_blur_sigma=0.7),
    "noise blurred 1.5": Condition(noise_blur_sigma=1.5),
    "JPEG": Condition(noise=3, jpeg_quality=85),
    "gamma": Condition(mapping="gamma"),
    "non-monotonic": Condition(mapping="folded"),
    "16-bit, hot pixels": Condition(noise=0.3, dtype="uint16", hot_pixels=True),
    "float": Condition(dtype="float32"),
    "color": Condition(channel_count=3, mapping="gamma"),
    "3-D": Condition(plane_count=32),
    "60% zero background": Condition(background_fraction=0.6),
    "saturation": Condition(mapping="saturating"),
    "uniform materials": Condition(scene="materials"),
}

MAPPINGS = {
    "same": lambda intensity: intensity,
    "linear": lambda intensity: 0.8 * intensity + 12,
    "gamma": lambda intensity: 210 * (intensity / 210) ** 0.6,
    "folded": lambda intensity: 110 + 70 * np.sin(intensity / 28),
    "saturating": lambda intensity: 1.8 * intensity,
}


def generate_noise_field(rng, shape, sigma):
    """Return Gaussian-filtered noise with zero mean and unit variance."""
    field = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigma, mode="wrap", truncate=3)
    return (field - field.mean()) / field.std()


def generate_scene(rng, condition, shape):
    """Return the noise-free intensities of `condition.scene`."""
    if condition.scene == "stars":
        points = np.zeros(shape)
        points.flat[rng.integers(points.size, size=points.size // 1500)] = (
            500 / rng.random(points.size // 1500) ** 0.9
        )
        return 200 + np.minimum(ndimage.gaussian_filter(points, 1.6), 40000)
    texture = (
        0.75 * generate_noise_field(rng, shape, 12)
        + 0.55 * generate_noise_field(rng, shape, 3)
        + 0.3 * generate_noise_field(rng, shape, 1)
    )
    if condition.scene == "materials":
        return np.array([50.0, 90, 140, 190])[np.digitize(texture, [-1, 0, 1.2])]
    return np.clip(115 + 23 * texture, 5, 225)


def generate_patch_mask(rng, shape, changed_fraction):
    """Return a mask of four boxes, one per quadrant, that cover `changed_fraction` of the image."""
    truth = np.zeros(shape, bool)
    scale = changed_fraction ** (1 / len(shape))
    cell = np.array([*shape[:-2], shape[-2] // 2, shape[-1] // 2])
    size = np.round(cell * scale).astype(int)
    for corner in np.ndindex(2, 2):
        start = rng.integers(cell - size + 1)
        start[-2:] += cell[-2:] * corner
        truth[tuple(map(slice, start, start + size, strict=True))] = True
    return truth


def make_pair(
    condition, seed, changed_fraction=0.0, sigmas=8.0, side=SIDE, truth=None, changed_image="after"
):
    """Return BEFORE and AFTER as [C, Z, Y, X], and the ground-truth mask as [Z, Y, X].

    A change is `sigmas` times the noise of the difference, added to the image `changed_image`.
    """
    rng = np.random.default_rng(seed)
    plane_side = round(side / condition.plane_count**0.5)
    shape = (side, side) if condition.plane_count == 1 else (condition.plane_count, plane_side, plane_side)
    base_scene = generate_scene(rng, condition, shape)
    radiance = np.array(
        [base_scene]
        if condition.channel_count == 1
        else [
            0.7 * base_scene + 0.3 * generate_scene(rng, condition, shape)
            for _ in range(condition.channel_count)
        ]
    )
    mapping = MAPPINGS[condition.mapping]
    truth = generate_patch_mask(rng, shape, changed_fraction) if truth is None else truth
    clean = {"before": radiance, "after": mapping(radiance)}
    if condition.scene == "stars":
        difference_sigma = np.sqrt(2 * radiance)
    elif condition.scene == "speckle":
        difference_sigma = radiance * 0.35
    else:
        difference_sigma = condition.noise * np.hypot(1, mapping(radiance + 0.5) - mapping(radiance - 0.5))
    if condition.mapping == "saturating":  # a change into the clipped range would be undetectable
        clean["after"], sigmas = np.where(truth, np.minimum(clean["after"], 255), clean["after"]), -sigmas
    clean[changed_image] = clean[changed_image] + truth * sigmas * difference_sigma
    background_mask = np.zeros(shape, bool)
    if condition.background_fraction:
        distance = np.hypot(*(np.indices(shape)[-2:] - side / 2))
        background_mask = distance > np.quantile(distance, 1 - condition.background_fraction)
    hot_pixel_mask = rng.random(shape) < 1e-4 * condition.hot_pixels
    images = [
        _simulate_sensor(rng, condition, clean[name], background_mask, hot_pixel_mask)
        for name in ("before", "after")
    ]
    shape_zyx = (condition.plane_count, *shape[-2:])
    return *(image.reshape(-1, *shape_zyx) for image in images), (truth & ~background_mask).reshape(shape_zyx)


def _simulate_sensor(rng, condition, radiance, background_mask, hot_pixel_mask):
    if condition.scene == "stars":
        return rng.poisson(radiance).astype(np.uint16)
    if condition.scene == "speckle":
        return (radiance * rng.gamma(16, 1 / 16, radiance.shape)).astype(np.float32)
    noise = np.array(
        [generate_noise_field(rng, channel.shape, condition.noise_blur_sigma) for channel in radiance]
    )
    if len(noise) > 1:
        noise = 0.8 * noise + 0.6 * generate_noise_field(rng, radiance.shape[1:], condition.noise_blur_sigma)
    image = np.where(background_mask, 0, radiance + condition.noise * noise)
    if condition.dtype == "float32":
        return (image / 255).astype(np.float32)
    if condition.dtype == "uint16":
        return np.where(hot_pixel_mask, 65535, np.round(image * 16)).astype(np.uint16)
    image = np.clip(np.round(image), 0, 255).astype(np.uint8)
    return apply_jpeg_compression(image[0], condition.jpeg_quality)[None] if condition.jpeg_quality else image


def apply_jpeg_compression(image, quality):
    """Return `image` after JPEG encoding and decoding."""
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "JPEG", quality=quality)
    return np.array(Image.open(stream))
