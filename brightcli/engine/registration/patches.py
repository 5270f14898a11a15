"""Local displacements between two images, from the cross-correlation of a grid of band-passed patches."""

from functools import partial, reduce

import numpy as np

from brightcli.blocks import Array, Mask
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.engine.registration.parameters import RegistrationParameters
from brightcli.engine.registration.pyramid import GrayImage, Level
from brightcli.spatial.resampling import resample_source, transform_points
from brightcli.structures import internal_dataclass


@internal_dataclass
class Matches:
    """One correspondence for each of N patches. Points are (x, y) or (x, y, z) at full resolution.

    Attributes:
        points: [N, D], the centroid of the patch's structure in BEFORE.
        targets: [N, D], where that structure is in AFTER.
        metrics: [N, D, D], quadratic forms that convert an offset from a target to squared pixels of the
            level. They discount the direction along an edge, in which a patch has no information.
        peak_correlations: [N], the magnitude of the correlation at the target.
        correlations: [N], that under the transform with which AFTER was sampled.
        is_usable: [N], whether the patch is valid and not constant in both images.
        is_matched: [N], whether it also has a high enough peak.
    """

    points: Array
    targets: Array
    metrics: Array
    peak_correlations: Array
    correlations: Array
    is_usable: Mask
    is_matched: Mask

    def compute_errors(self, matrix: Array) -> Array:
        """Return the distance [N] of each target from the prediction of `matrix`; infinity if unmatched."""
        offsets = transform_points(matrix, self.points) - self.targets
        squares = np.einsum("ni,nij,nj->n", offsets, self.metrics, offsets)
        distances: Array = np.where(self.is_matched, np.sqrt(np.abs(squares)), np.inf)
        return distances


class PatchGrid:
    """Evenly spaced patches of BEFORE at one level, which can be matched under any transform."""

    def __init__(
        self, level: Level, patch_count: int, bounds: Array | None, parameters: RegistrationParameters
    ) -> None:
        """`bounds` holds two corners as fractions of BEFORE's sides; by default the grid covers all of it."""
        self.level, self._parameters = level, parameters
        count = len(level.factors)
        image_shape = level.before.sides
        lower, upper = image_shape * (np.array([[0], [1]]) if bounds is None else bounds)
        extent = upper - lower
        sides = np.minimum(parameters.patch_side[count - 2] / level.pixel_size, extent / 3)
        # Multiples of 4 have fast Fourier transforms.
        self._shape = np.maximum(sides // 4 * 4, parameters.min_patch_side).astype(int)
        spans = np.maximum(extent - self._shape, 0)
        self._origins = _plan_origins(spans / self._shape, patch_count) * spans + lower
        self._origins = np.minimum(self._origins, image_shape - self._shape).astype(int)
        # Array axes are in the opposite order to coordinates.
        self._axes = tuple(range(1, count + 1))
        self._filters = [
            list(map(_create_gaussian_matrix, self._shape[::-1], sigma / level.pixel_size[::-1], strict=True))
            for sigma in parameters.band_sigmas
        ]
        self._window = reduce(np.multiply.outer, map(_create_taper, self._shape[::-1]))
        self._before = np.stack([level.before.read_region(origin, self._shape) for origin in self._origins])
        valid_fractions = np.isfinite(self._before).mean(axis=self._axes)
        is_kept = valid_fractions >= min(parameters.min_valid_fraction, valid_fractions.max())
        self._before, self._origins = self._before[is_kept], self._origins[is_kept]

    def match_patches(self, matrix: Array) -> Matches:
        """Measure each patch's displacement from `matrix`, which maps BEFORE's points to AFTER's."""
        scaling = self.level.scaling
        level_matrix = np.linalg.solve(scaling, matrix @ scaling)
        after = self._sample_after(level_matrix)
        valid = np.isfinite(self._before) & np.isfinite(after)
        (fixed, has_fixed), (moving, has_moving) = self._compute_features([self._before, after], valid)
        is_usable = (
            has_fixed & has_moving & (valid.mean(axis=self._axes) >= self._parameters.min_valid_fraction)
        )
        spectra = np.fft.rfftn(fixed, axes=self._axes).conj() * np.fft.rfftn(moving, axes=self._axes)
        surfaces = np.fft.irfftn(spectra, fixed.shape[1:], self._axes)
        lags, heights, curvatures, is_peak = _find_peaks(surfaces)
        correlations = np.abs(surfaces.reshape(len(surfaces), -1)[:, 0])

        centroids = self._origins + _compute_centroids(np.square(fixed))
        to_after = matrix @ scaling
        targets = transform_points(to_after, centroids + lags)
        steps = [
            transform_points(to_after, centroids + lags + unit) - targets for unit in np.eye(len(self._axes))
        ]
        inverse_jacobians = np.linalg.inv(np.stack(steps, axis=-1))
        metrics = inverse_jacobians.mT @ curvatures @ inverse_jacobians
        is_matched = is_usable & is_peak & (heights >= self._parameters.min_correlation)
        points = transform_points(scaling, centroids)
        return Matches(points, targets, metrics, heights, correlations * is_usable, is_usable, is_matched)

    def _sample_after(self, matrix: Array) -> Array:
        """Return the stack of AFTER's patches under `matrix`, which is in the points of this level."""
        after, before = self.level.after, self.level.before.source
        if not np.array_equal(matrix, np.eye(len(matrix))):
            if len(matrix) == 3 or before.pixel_count > self._before.size:
                return np.stack([self._warp_patch(matrix, origin) for origin in self._origins])
            # The patches of a small volume overlap, so it is cheaper to resample all of it.
            after = GrayImage(resample_source(after.source, before.spatial_shape, matrix), 3, is_loaded=True)
        return np.stack([after.read_region(origin, self._shape) for origin in self._origins])

    def _warp_patch(self, matrix: Array, origin: Array) -> Array:
        """Return AFTER at the points to which `matrix` takes the patch at `origin`."""
        after, matrix = self.level.after, matrix.copy()
        matrix[:, -1] += matrix[:, :-1] @ origin
        if len(origin) == 3:
            resampled = resample_source(after.source, to_shape_zyx(self._shape[::-1]), matrix)
            return GrayImage(resampled, 3, is_loaded=False).read_all()
        # For hundreds of small patches, one call each is several times faster than `resample_source`.
        import cv2

        width, height = self._shape.tolist()
        if (region := after.values) is None:
            corners = transform_points(matrix, np.array([[0, 0], [width, 0], [0, height], [width, height]]))
            start = np.floor(corners.min(axis=0)).astype(int) - 2
            region = after.read_region(start, corners.max(axis=0).astype(int) - start + 4)
            matrix[:-1] -= np.outer(start, matrix[-1])
        warp_region = partial(cv2.warpPerspective, region, matrix, (width, height), borderValue=np.nan)
        patch: Array = warp_region(flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
        if (is_invalid := np.isnan(patch)).any():
            # With the smaller kernel, scattered invalid pixels do not invalidate most of the patch.
            patch[is_invalid] = warp_region(flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)[is_invalid]
        return patch

    def _compute_features(self, stacks: list[Array], valid: Mask) -> list[tuple[Array, Mask]]:
        """Return each stack band-passed, tapered and with unit norm, and which patches are not constant."""
        weights = self._window
        supports: list[Array] = [np.ones((), np.float32)] * 2
        if not valid.all():
            # Normalized convolution: the boundary of an invalid area is not an edge of the scene.
            supports = [
                _apply_filter(valid.astype(np.float32), matrices) + 1e-6 for matrices in self._filters
            ]
            weights = weights * np.clip(3 * supports[1] - 1.7, 0, 1)
        features = []
        for stack in stacks:
            highest = stack.max(self._axes, keepdims=True, where=valid, initial=np.finfo(stack.dtype).min)
            depths = np.where(valid, highest, 0) - np.where(valid, stack, 0)
            ranges = depths.max(self._axes, keepdims=True)
            # Interpolation leaves rounding errors in constant areas.
            is_varying = ranges > 16 * np.finfo(stack.dtype).eps * np.abs(highest)
            scaled = (depths / np.where(is_varying, ranges, np.inf)).astype(np.float32)
            fine, coarse = (
                _apply_filter(scaled, matrices) / support
                for matrices, support in zip(self._filters, supports, strict=True)
            )
            band = (fine - coarse) * weights
            norms = np.sqrt(np.square(band).sum(self._axes, keepdims=True))
            features.append((band / np.maximum(norms, 1e-3), norms.ravel() > 1e-3))
        return features


def _plan_origins(spans: Array, patch_count: int) -> Array:
    """Return a grid [N, D] in the unit cube, for `spans` in patch sides. Patches overlap by at most half."""
    counts = np.ones(len(spans), int)
    while (gaps := spans / counts).max() >= 0.5 and counts.prod() < patch_count:
        counts[gaps.argmax()] += 1
    indices = np.argwhere(np.ones(counts))
    return np.where(counts > 1, indices / np.maximum(counts - 1, 1), 0.5)


def _create_gaussian_matrix(length: int, sigma: float) -> Array:
    """Return the matrix of a local linear fit with Gaussian weights, which preserves any ramp."""
    offsets = np.subtract.outer(np.arange(length), np.arange(length))
    weights = np.exp(-0.5 * np.square(offsets / max(sigma, 0.4)))
    # Tiny weights would be subnormal in float32, and slow.
    weights[weights < 1e-6] = 0
    first, second = ((weights * offsets**power).sum(axis=1, keepdims=True) for power in (1, 2))
    weights *= second - first * offsets
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _apply_filter(stack: Array, matrices: list[Array]) -> Array:
    """Apply one matrix along each spatial axis of `stack` [N, ...]."""
    filtered: Array = matrices[-2] @ stack @ matrices[-1].T
    if len(matrices) == 3:
        filtered = matrices[0] @ filtered.reshape(*stack.shape[:2], -1)
    return filtered.reshape(stack.shape)


def _create_taper(length: int) -> Array:
    """Return a Tukey window whose ramps each span a quarter of `length`."""
    centers = np.arange(length) + 0.5
    ramp = np.minimum(centers, centers[::-1]).clip(max=length / 4)
    return np.asarray(np.sin(2 * np.pi * ramp / length) ** 2, np.float32)


def _compute_centroids(energies: Array) -> Array:
    """Return the centroids [N, D] of `energies` [N, ...], each of which sums to 1."""
    axes = range(1, energies.ndim)
    profiles = [energies.sum(tuple(set(axes) - {axis})) for axis in reversed(axes)]
    return np.column_stack([profile @ np.arange(profile.shape[1]) for profile in profiles])


def _find_peaks(surfaces: Array) -> tuple[Array, Array, Array, Mask]:
    """Find the extremum of each circular correlation surface [N, ...], within a third of its side.

    Returns:
        The subpixel lags [N, D]; the magnitudes there; the curvatures [N, D, D], scaled to a largest
        eigenvalue of 1; and whether the extremum is a true peak instead of the limit of the search.
    """
    count, shape = len(surfaces), np.array(surfaces.shape[:0:-1])
    in_range = reduce(np.multiply.outer, [np.abs(np.fft.fftfreq(side)) < 1 / 3 for side in shape[::-1]])
    flat_indices = np.abs(surfaces * in_range).reshape(count, -1).argmax(axis=1)
    indices = np.column_stack(np.unravel_index(flat_indices, surfaces.shape[1:])[::-1])
    signs = np.sign(surfaces.reshape(count, -1)[np.arange(count), flat_indices])

    def sample_surfaces(offset: Array) -> Array:
        wrapped = (indices + offset) % shape
        values = signs * surfaces[(np.arange(count), *wrapped.T[::-1])]
        return np.asarray(values, float)

    units = np.eye(len(shape), dtype=int)
    center = sample_surfaces(0 * units[0])
    gradients = np.column_stack([sample_surfaces(unit) - sample_surfaces(-unit) for unit in units]) / 2
    curvatures = np.empty((count, len(shape), len(shape)))
    for i, first in enumerate(units):
        curvatures[:, i, i] = 2 * center - sample_surfaces(first) - sample_surfaces(-first)
        for j, second in enumerate(units[:i]):
            diagonal = sample_surfaces(first + second) + sample_surfaces(-first - second)
            antidiagonal = sample_surfaces(first - second) + sample_surfaces(second - first)
            curvatures[:, i, j] = curvatures[:, j, i] = (antidiagonal - diagonal) / 4
    eigenvalues, eigenvectors = np.linalg.eigh(curvatures)
    largest = np.maximum(eigenvalues[:, -1:], 1e-9)
    ratios = np.clip(eigenvalues / largest, 0.01, 1)
    curvatures = (eigenvectors * ratios[:, None]) @ eigenvectors.mT
    offsets = np.linalg.solve(curvatures, (gradients / largest)[..., None])[..., 0]
    is_peak = np.abs(offsets).max(axis=1) < 2
    offsets = offsets.clip(-2, 2)
    heights = np.minimum(center + np.vecdot(gradients, offsets) / 2, 1)
    lags = (indices + shape // 2) % shape - shape // 2
    return lags + offsets, heights, curvatures, is_peak
