"""Initial estimates of a transform that is too large for patch matching. They need verification."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array
from brightcli.engine.registration.parameters import RegistrationParameters
from brightcli.engine.registration.pyramid import Level
from brightcli.spatial.resampling import transform_points

# The angles, over half a turn, at which amplitude spectra are compared.
_ANGLE_COUNT = 720


class Peak(NamedTuple):
    """A phase correlation peak: its full-resolution matrix, and its height in standard deviations."""

    matrix: Array
    z_score: float


class GlobalSearch:
    """Searches one level, which is held in memory."""

    def __init__(self, level: Level, parameters: RegistrationParameters) -> None:
        self._level, self._parameters = level, parameters
        self._images = [_normalize_image(image.read_all()) for image in (level.before, level.after)]

    def find_shifts(self) -> list[Peak]:
        """Return the highest peaks of the phase correlation (Kuglin and Hines, 1975), the highest first."""
        peaks = _find_phase_peaks(self._images[0], self._images[1], self._parameters)
        return [Peak(self._scale_matrix(matrix), z_score) for matrix, z_score in peaks]

    def find_rotation(self) -> Array | None:
        """Return the best 2-D rigid motion, by half a turn or by the angle between the amplitude spectra.

        The result is None if no angle gives a significant phase correlation.
        """
        import cv2

        before, after = self._images
        center, after_center = ((np.array(image.shape[::-1]) - 1) / 2 for image in self._images)
        angle = _estimate_angle(before, after)
        best = Peak(np.eye(3), 0)
        for degrees in (180, angle, angle + 180):
            rotation = np.vstack([cv2.getRotationMatrix2D(center.tolist(), -degrees, 1), [0, 0, 1]])
            rotation[:2, 2] += after_center - center
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            rotated = cv2.warpAffine(after, rotation[:2], before.shape[::-1], flags=flags, borderValue=np.nan)
            shift, z_score = _find_phase_peaks(before, rotated, self._parameters)[0]
            if z_score > best.z_score:
                best = Peak(self._scale_matrix(rotation @ shift), z_score)
        return best.matrix if best.z_score > self._parameters.min_peak_z_score else None

    def find_homography(self) -> Array | None:
        """Return the homography between SIFT keypoints (Lowe, 2004), or None if too few of them agree."""
        import cv2

        parameters = self._parameters
        detector = cv2.SIFT.create(
            parameters.max_keypoint_count, contrastThreshold=parameters.min_keypoint_contrast
        )
        points, descriptors = [], []
        for image in self._images:
            pixels = np.nan_to_num(image, nan=0.5).clip(0, 1) * 255
            keypoints, image_descriptors = detector.detectAndCompute(pixels.astype(np.uint8), None)
            if len(keypoints) < 2 * parameters.min_match_count:
                return None
            points.append(np.array([keypoint.pt for keypoint in keypoints]))
            descriptors.append(image_descriptors)
        # Indexing by the keypoint of AFTER keeps many keypoints from collapsing onto one.
        indices = {
            first.trainIdx: first.queryIdx
            for first, second in cv2.BFMatcher().knnMatch(descriptors[0], descriptors[1], k=2)
            if first.distance < parameters.max_descriptor_ratio * second.distance
        }
        if len(indices) < 2 * parameters.min_match_count:
            return None
        sources, targets = points[0][list(indices.values())], points[1][list(indices)]
        matrix, inliers = cv2.findHomography(sources, targets, cv2.USAC_MAGSAC, parameters.max_keypoint_error)
        if matrix is None or inliers.sum() < 2 * parameters.min_match_count:
            return None
        return self._scale_matrix(matrix * np.sign(np.linalg.det(matrix)))

    def find_volume_motion(self) -> Array:
        """Return the 3-D rigid motion that maximizes the correlation of the blurred volumes, locally."""
        from scipy import ndimage, optimize
        from scipy.spatial.transform import Rotation

        parameters, pixel_size = self._parameters, self._level.pixel_size
        center, after_center = ((np.array(image.shape[::-1]) - 1) / 2 for image in self._images)
        valid_indices = np.argwhere(np.isfinite(self._images[0]))
        indices = np.random.default_rng(0).permutation(valid_indices)[: parameters.volume_sample_count]
        radius = np.linalg.norm(center * pixel_size)

        def create_matrix(motion: Array) -> Array:
            rotation = Rotation.from_rotvec(motion[:3]).as_matrix()
            matrix = np.eye(4)
            matrix[:3, :3] = rotation * pixel_size / pixel_size[:, None]
            matrix[:3, 3] = after_center - matrix[:3, :3] @ center + motion[3:] * radius / pixel_size
            return matrix

        def compute_residuals(motion: Array, fixed: Array, after: Array) -> Array:
            points = transform_points(create_matrix(motion), indices[:, ::-1])
            moving = ndimage.map_coordinates(after, points.T[::-1], float, order=1, mode="nearest")
            border_distances = (after_center - np.abs(points - after_center)).min(axis=1)
            weights = border_distances.clip(1e-3, 1)
            return np.asarray(_standardize_values(moving, weights) - _standardize_values(fixed, weights))

        motion = np.zeros(6)
        for relative_sigma in parameters.volume_blur_fractions if len(indices) > len(motion) else ():
            sigmas = relative_sigma * radius / pixel_size[::-1]
            before, after = (
                ndimage.gaussian_filter(np.nan_to_num(image), sigmas, truncate=2.5) for image in self._images
            )
            fixed = before[tuple(indices.T)]
            motion = optimize.least_squares(compute_residuals, motion, max_nfev=20, args=(fixed, after)).x
        return self._scale_matrix(create_matrix(motion))

    def _scale_matrix(self, matrix: Array) -> Array:
        scaling = self._level.scaling
        return np.asarray(scaling @ matrix @ np.linalg.inv(scaling))


def _normalize_image(image: Array) -> Array:
    """Return float32 values of which all but outliers are in 0..1. NaN is preserved."""
    sample = image[np.isfinite(image)][::7].astype(float)
    low, high = np.quantile(sample, [0.002, 0.998]) if sample.size else (0, 1)
    scaled = (image - low) / (high - low or 1)
    return np.asarray(scaled.clip(-1, 2), np.float32)


def _standardize_values(values: Array, weights: Array) -> Array:
    """Return the weighted deviations from the weighted mean, with unit norm."""
    deviations = weights * (values - np.average(values, weights=weights))
    return np.asarray(deviations / (np.linalg.norm(deviations) or 1))


def _compute_spectrum(image: Array, shape: tuple[int, ...]) -> Array:
    """Return the Fourier transform, padded to `shape`, of the Laplacian of `image`; it has no border step."""
    interior = (slice(1, -1),) * image.ndim
    laplacian = np.zeros_like(image[interior])
    for axis in range(image.ndim):
        laplacian += np.diff(image, 2, axis)[(*interior[:axis], slice(None), *interior[axis + 1 :])]
    return np.fft.rfftn(np.nan_to_num(laplacian), shape, range(image.ndim))


def _find_phase_peaks(before: Array, after: Array, parameters: RegistrationParameters) -> list[Peak]:
    import cv2

    # With this padding, shifts of up to 5/8 of a side are unambiguous.
    shape = tuple(cv2.getOptimalDFTSize(int(1.25 * side)) for side in np.maximum(before.shape, after.shape))
    spectrum = _compute_spectrum(before, shape).conj() * _compute_spectrum(after, shape)
    frequencies = [*map(np.fft.fftfreq, shape[:-1]), np.fft.rfftfreq(shape[-1])]
    # The highest frequencies hold mostly noise, and do not survive a small rotation.
    gains = [np.exp(-2 * np.square(np.pi * values), dtype=np.float32) for values in frequencies]
    spectrum *= reduce(np.multiply.outer, gains) / (np.abs(spectrum) + np.float32(1e-12))
    surface = np.abs(np.fft.irfftn(spectrum, shape, range(len(shape))))
    surface /= np.sqrt(np.square(surface).mean()) or 1
    peaks: list[Peak] = []
    for _ in range(parameters.peak_count):
        index = np.array(np.unravel_index(surface.argmax(), shape))
        z_score = float(surface.max())
        if peaks and z_score <= parameters.min_relative_peak_height * peaks[0].z_score:
            break
        matrix = np.eye(len(shape) + 1)
        # Lags wrap around half way between the two shifts at which the images cease to overlap.
        lowest = (np.subtract(after.shape, before.shape) - shape) // 2
        matrix[:-1, -1] = ((index - lowest) % shape + lowest)[::-1]
        peaks.append(Peak(matrix, z_score))
        neighbors = (np.arange(-4, 5)[:, None] + index) % shape
        surface[np.ix_(*neighbors.T)] = 0
    return peaks


def _estimate_angle(before: Array, after: Array) -> float:
    """Return the angle in degrees, modulo 180, between polar spectra (Reddy and Chatterji, 1996)."""
    import cv2

    side = cv2.getOptimalDFTSize(max(*before.shape, *after.shape))
    angles = np.pi * (np.arange(_ANGLE_COUNT) / _ANGLE_COUNT - 0.5)
    radii = np.arange(side // 32, side // 4)
    columns = np.outer(np.cos(angles), radii).astype(np.float32)
    rows = np.outer(np.sin(angles), radii).astype(np.float32) + side // 2
    spectra = []
    for image in (before, after):
        window = np.outer(*map(np.hanning, image.shape)).astype(np.float32)
        amplitudes = np.abs(_compute_spectrum(image * np.sqrt(window), (side, side)))
        polar = cv2.remap(np.fft.fftshift(amplitudes, 0), columns, rows, cv2.INTER_LINEAR)
        spectra.append(np.fft.rfft(polar / (polar.mean(axis=0) + 1e-12), axis=0))
    cross_power = (spectra[0].conj() * spectra[1]).sum(axis=1)
    return float(np.fft.irfft(cross_power).argmax() * 180 / _ANGLE_COUNT)
