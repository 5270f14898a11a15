"""Change detection by IR-MAD (Nielsen, 2007) in NumPy and SciPy: `irmad.py BEFORE AFTER`.

The inputs are [Y, X] or [Y, X, C]. The mask is the root of the smoothed chi-square statistic, above Otsu's
threshold.
"""

import sys

import numpy as np
import tifffile
from scipy import linalg, ndimage, special

MAX_ITERATIONS = 30
CORRELATION_TOLERANCE = 0.001
SMOOTHING_SIGMA = 1.5


def compute_chi_square(pixels, weights):
    """Return the statistic of each column of `pixels` [2 * C, N], and the canonical correlations."""
    weights = weights / weights.sum()
    centered = pixels - (pixels @ weights)[:, None]
    covariance = (centered * weights) @ centered.T
    first, second = slice(len(pixels) // 2), slice(len(pixels) // 2, None)
    first_whitening, second_whitening = (
        linalg.inv(linalg.cholesky(covariance[half, half], lower=True)) for half in (first, second)
    )
    left, correlations, right = linalg.svd(first_whitening @ covariance[first, second] @ second_whitening.T)
    projection = np.hstack([left.T @ first_whitening, -right @ second_whitening])
    variates = projection / np.sqrt(np.maximum(2 * (1 - correlations), 1e-12))[:, None] @ centered
    return np.einsum("cn,cn->n", variates, variates), correlations


def compute_otsu_threshold(values):
    counts, edges = np.histogram(values, 256)
    fractions = np.cumsum(counts)[:-1] / values.size
    moments = np.cumsum(counts * (edges[:-1] + edges[1:]) / 2) / values.size
    between_class_variance = (moments[-1] * fractions - moments[:-1]) ** 2 / (fractions * (1 - fractions))
    return edges[between_class_variance.argmax() + 1]


images = np.dstack([tifffile.imread(path) for path in sys.argv[1:]])
pixels = images.reshape(-1, images.shape[-1]).T.astype(np.float64, order="C")
weights, previous_correlations = np.ones(pixels.shape[1]), 0
for _ in range(MAX_ITERATIONS):
    chi_square, correlations = compute_chi_square(pixels, weights)
    if abs(correlations - previous_correlations).max() < CORRELATION_TOLERANCE:
        break
    weights, previous_correlations = special.chdtrc(len(correlations), chi_square), correlations
distance = np.sqrt(ndimage.gaussian_filter(chi_square.reshape(images.shape[:2]), SMOOTHING_SIGMA))
tifffile.imwrite("out.tif", (distance > compute_otsu_threshold(distance)) * np.uint8(255))
