"""A direct NumPy, SciPy and scikit-image version of each operation: `reference.py OPERATION INPUT...`."""

import sys

import numpy as np
import tifffile


def normalize(reference, image):
    covariance = np.cov(image.ravel(), reference.ravel())
    gain = covariance[0, 1] / covariance[0, 0]
    return (gain * image + (reference.mean() - gain * image.mean())).round().clip(0, 65535).astype(np.uint16)


def subtract(before, after):
    column, row = ((image / (image.max() + 1.0) * 256).astype(np.uint8) for image in (before, after))
    counts = np.histogram2d(column.ravel(), row.ravel(), 256, [(0, 256)] * 2)[0]
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    table = (fractions[:, None] * (fractions[:, None] < fractions[..., None])).sum(axis=2)
    return table.astype(np.float32)[column, row]


def fuse(p_values):
    from scipy import ndimage, special

    return special.gammaincc(5, -ndimage.convolve(np.log(p_values), ndimage.generate_binary_structure(2, 1)))


def measure_regions(flagged):
    from skimage.measure import label

    print(np.sort(np.bincount(label(flagged).ravel())[1:])[::-1][:100])
    return flagged * np.uint8(255)


def threshold(p_values):
    ordered = np.sort(p_values, axis=None)
    passing = ordered[ordered <= 0.05 * np.arange(1, p_values.size + 1) / p_values.size]
    return measure_regions(p_values <= passing.max(initial=0))


def detect(before, after):
    from skimage.filters import gaussian, threshold_otsu

    difference = abs(gaussian(normalize(before, after).astype(np.float32) - before, 1.5))
    return measure_regions(difference > threshold_otsu(difference))


operation, *paths = sys.argv[1:]
operations = {function.__name__: function for function in (normalize, subtract, fuse, threshold, detect)}
tifffile.imwrite("out.tif", operations[operation](*map(tifffile.imread, paths)))
