"""Robust fits of transforms to matches, and the selection of the simplest adequate one."""

from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array
from brightcli.engine.registration.parameters import RegistrationParameters
from brightcli.engine.registration.patches import Matches
from brightcli.settings import TransformKind
from brightcli.spatial.resampling import transform_points


class Transform(NamedTuple):
    """A homogeneous `matrix` from BEFORE's points to AFTER's, and the model to which it belongs."""

    kind: TransformKind
    matrix: Array


def fit_transform(
    matches: Matches,
    initial_matrix: Array,
    kinds: tuple[TransformKind, ...],
    pixel_size: Array,
    parameters: RegistrationParameters,
) -> Transform:
    """Fit each of `kinds`, and return the best by a geometric robust information criterion (Torr, 1998).

    Args:
        matches: At least one must be matched.
        initial_matrix: The estimate from which every fit starts.
        kinds: The models, the simplest first.
        pixel_size: The physical size along (x, y) or (x, y, z), which defines a rigid motion.
        parameters: The tuning constants.
    """
    problem = _Problem(matches, pixel_size)
    transforms: list[Transform] = []
    parameter_counts = []
    for kind in kinds:
        generators = _create_generators(kind, len(pixel_size))
        if transforms and len(generators) > matches.is_matched.sum():
            break
        transforms.append(Transform(kind, problem.fit_matrix(kind, generators, initial_matrix, parameters)))
        parameter_counts.append(len(generators))
    errors = np.array([matches.compute_errors(matrix)[matches.is_matched] for _, matrix in transforms])
    sigma = np.clip(np.median(errors, axis=1).min(), *parameters.error_sigma_range)
    losses = np.fmin(np.square(errors / sigma), parameters.max_squared_z_score)
    costs = losses.sum(axis=1) + parameters.parameter_penalty * np.array(parameter_counts)
    return transforms[int(costs.argmin())]


class _Problem:
    """The matched points in centered, isotropic coordinates of about unit size."""

    def __init__(self, matches: Matches, pixel_size: Array) -> None:
        points = matches.points[matches.is_matched]
        scales = pixel_size / (np.ptp(points * pixel_size, axis=0).max() + 1)
        self._normalization = np.diag([*scales, 1.0])
        self._normalization[:-1, -1] = -scales * points.mean(axis=0)
        self._points = transform_points(self._normalization, points)
        self._homogeneous = np.column_stack([self._points, np.ones(len(points))])
        self._targets = transform_points(self._normalization, matches.targets[matches.is_matched])
        self._metrics = matches.metrics[matches.is_matched] / np.outer(scales, scales)
        self._weights = np.square(matches.peak_correlations[matches.is_matched])

    def fit_matrix(
        self,
        kind: TransformKind,
        generators: Array,
        initial_matrix: Array,
        parameters: RegistrationParameters,
    ) -> Array:
        """Minimize a Cauchy loss of decreasing scale by reweighted Gauss-Newton steps."""
        inverse = np.linalg.inv(self._normalization)
        matrix = self._project_matrix(self._normalization @ initial_matrix @ inverse, kind)
        tangents = np.einsum("kij,nj->nik", generators, self._homogeneous)
        for scale in parameters.robust_scales:
            mapped = self._homogeneous @ matrix.T
            predictions = mapped[:, :-1] / mapped[:, -1:]
            derivatives = matrix @ tangents / mapped[:, -1, None, None]
            jacobians = derivatives[:, :-1] - predictions[..., None] * derivatives[:, -1:]
            offsets = self._targets - predictions
            squared_errors = np.einsum("ni,nij,nj->n", offsets, self._metrics, offsets)
            weights = self._weights / (1 + squared_errors / scale**2)
            weighted = (weights[:, None, None] * self._metrics @ jacobians).reshape(-1, len(generators))
            normal_matrix = weighted.T @ jacobians.reshape(weighted.shape)
            step = np.linalg.lstsq(normal_matrix, offsets.ravel() @ weighted, rcond=1e-6)[0]
            matrix = matrix + matrix @ (generators.T @ step).T
            if kind == "rigid":
                matrix[:-1, :-1] = _find_nearest_rotation(matrix[:-1, :-1])
        matrix = inverse @ matrix @ self._normalization
        if kind == "shift":
            matrix[:-1, :-1] = np.eye(len(matrix) - 1)
        return np.asarray(matrix / abs(matrix[-1, -1]))

    def _project_matrix(self, matrix: Array, kind: TransformKind) -> Array:
        """Return the transform of `kind` that agrees with `matrix` best near the origin."""
        matrix = matrix / matrix[-1, -1]
        if kind == "perspective":
            return np.asarray(matrix)
        linear = matrix[:-1, :-1] - np.outer(matrix[:-1, -1], matrix[-1, :-1])
        projected = np.eye(len(matrix))
        projected[:-1, -1] = matrix[:-1, -1]
        if kind != "shift":
            projected[:-1, :-1] = linear if kind == "affine" else _find_nearest_rotation(linear)
        return projected


def _find_nearest_rotation(matrix: Array) -> Array:
    left, _, right = np.linalg.svd(matrix)
    return np.asarray(left @ right)


def _create_generators(kind: TransformKind, dimension_count: int) -> Array:
    """Return the derivatives [K, D + 1, D + 1] of the model's matrix at the identity."""
    size, axes = dimension_count + 1, range(dimension_count)
    units = np.eye(size * size).reshape((size,) * 4)
    generators = [units[axis, -1] for axis in axes]
    if kind == "rigid":
        generators += [units[i, j] - units[j, i] for i, j in combinations(axes, 2)]
    elif kind != "shift":
        generators += [units[i, j] for i, j in product(axes, axes)]
    if kind == "perspective":
        generators += [units[-1, axis] for axis in axes]
    return np.array(generators)
