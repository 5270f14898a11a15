"""Synthetic scenes with known ground truth, and helpers that run brightness fits on arrays."""

import numpy as np
from scipy import ndimage

from brightcli.blocks import ArraySource, collect_blocks
from brightcli.engine.normalization.pair import fit_pair
from brightcli.engine.normalization.settings import NormalizeSettings
from brightcli.engine.normalization.transform import transform_source


def create_source(array, valid=None, name="image.tif"):
    """Return a source for `array` and `valid`, each of shape [Y, X] or [C, Y, X]."""

    def to_czyx(values):
        return values.reshape(-1, 1, *values.shape[-2:])

    return ArraySource(to_czyx(array), None if valid is None else to_czyx(valid), name)


def fit_arrays(
    reference, image, *, valid=None, mask=None, weights=None, iterative_parameters=None, **settings
):
    """Call `fit_pair` on arrays. `valid` applies to `image`; `settings` are those of `NormalizeSettings`."""
    return fit_pair(
        create_source(reference, name="reference.tif"),
        create_source(image, valid),
        NormalizeSettings(**settings),
        mask=None if mask is None else create_source(mask, name="mask.tif"),
        weights=None if weights is None else create_source(weights, name="weights.tif"),
        iterative_parameters=iterative_parameters,
    )


def transform_array(image, fit):
    """Return `image`, of shape [Y, X] or [C, Y, X], transformed by `fit` as float64."""
    return collect_blocks(transform_source(create_source(image), fit, "float64")).data.reshape(image.shape)


def get_gains(fit):
    """Return the gain of each channel of an `ImageFit`."""
    return np.array([channel.a for channel in fit.channels])


def generate_scene(rng, size=256, bands=1):
    """Return smooth, correlated channels [bands, size, size] with mean 1000 and standard deviation 200."""
    fields = ndimage.gaussian_filter(rng.normal(size=(bands + 1, size, size)), (0, 3, 3))
    mixed = fields[0] + 0.7 * fields[1:]
    mixed -= mixed.mean(axis=(1, 2), keepdims=True)
    return 1000 + 200 * mixed / mixed.std(axis=(1, 2), keepdims=True)


def generate_change_mask(rng, size, fraction):
    """Return a mask of smooth regions that cover `fraction` of a square image."""
    field = ndimage.gaussian_filter(rng.normal(size=(size, size)), size / 30)
    return field > np.quantile(field, 1 - fraction)


def generate_changed_pair(rng, changed_fraction, kind, bands=3, size=256, noise=4.0):
    """Return a reference, an image with changes of `kind` in `changed_fraction` of it, and the true gains."""
    truth = generate_scene(rng, size, bands)
    true_gains = np.linspace(1.25, 0.8, bands)
    changed_values = {
        "cloud": 2500 + 30 * rng.normal(size=truth.shape),
        "other scene": generate_scene(rng, size, bands) + 300,
        "brighter": truth + 15 * noise,
        "shadow": 0.5 * truth,
        "uniform noise": rng.uniform(0, 4000, truth.shape),
    }[kind]
    is_changed = generate_change_mask(rng, size, changed_fraction)
    image = (np.where(is_changed, changed_values, truth) + 100) / true_gains[:, None, None]
    return truth + rng.normal(0, noise, truth.shape), image + rng.normal(0, noise, truth.shape), true_gains


def generate_star_field(rng, size=384, background=100, max_peak=3000):
    """Return expected photon counts. Stars exceed the noise of the background in 5% of the pixels."""
    points = np.zeros((size, size))
    star_count = size * size // 550
    points[tuple(rng.integers(0, size, (2, star_count)))] = (
        14 * max_peak * rng.uniform(0.15, 1, star_count) ** 3
    )
    return background + ndimage.gaussian_filter(points, 1.2)
