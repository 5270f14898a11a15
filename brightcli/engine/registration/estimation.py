"""The decision whether a pair is misaligned, and the coarse-to-fine estimate of its transform."""

from collections.abc import Iterator
from itertools import starmap
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, Mask
from brightcli.engine.registration.models import Transform, fit_transform
from brightcli.engine.registration.parameters import RegistrationParameters
from brightcli.engine.registration.patches import Matches, PatchGrid
from brightcli.engine.registration.pyramid import Pyramid
from brightcli.engine.registration.search import GlobalSearch
from brightcli.settings import TRANSFORM_KINDS, TransformKind
from brightcli.spatial.resampling import round_matrix, transform_points


class _Fit(NamedTuple):
    """A transform with which enough of the patches of `grid` agree."""

    transform: Transform
    grid: PatchGrid
    level_index: int
    matches: Matches
    is_inlier: Mask

    def compute_standard_error(self) -> float:
        """Return the approximate uncertainty of the transform, in full-resolution pixels."""
        errors = self.matches.compute_errors(self.transform.matrix)[self.is_inlier]
        return float(np.median(errors) * self.grid.level.factors.max() / np.sqrt(len(errors)))


class TransformEstimator:
    """Estimates the transform between the images of a pyramid."""

    def __init__(self, pyramid: Pyramid, max_kind: TransformKind, parameters: RegistrationParameters) -> None:
        self._pyramid, self._parameters = pyramid, parameters
        kinds = TRANSFORM_KINDS[: TRANSFORM_KINDS.index(max_kind) + 1]
        self._kinds = kinds if pyramid.dimension_count == 2 else kinds[:2]
        self._identity = Transform("shift", np.eye(pyramid.dimension_count + 1))
        self._grids: dict[tuple[int, int], PatchGrid] = {}

    def estimate_transform(self) -> Transform | None:
        """Return the transform to apply: the identity if the images are aligned, None if nothing matches."""
        if self._check_alignment():
            return self._identity
        fit = self._select_candidate()
        if fit is None:
            return None
        fit = self._refine_fit(fit)
        inlier_points = fit.matches.points[fit.is_inlier]
        if self._measure_spread(fit) < self._parameters.min_spread[self._pyramid.dimension_count - 2]:
            return None
        if not self._is_improvement(fit):
            displacements = transform_points(fit.transform.matrix, inlier_points) - inlier_points
            distance = np.median(np.linalg.norm(displacements / fit.grid.level.factors, axis=1))
            return self._identity if distance < self._parameters.max_inlier_error else None
        kind, matrix = fit.transform
        rounded = round_matrix(matrix, inlier_points, self._parameters.integer_tolerance)
        return Transform(kind, matrix if rounded is None else rounded)

    def _check_alignment(self) -> bool:
        """Return whether a sample of patches, at the finest level that has any match, is clearly aligned."""
        parameters = self._parameters
        for index in range(self._pyramid.level_count):
            if 2**index > parameters.max_check_factor:
                break
            grid = PatchGrid(self._pyramid.get_level(index), parameters.check_patch_count, None, parameters)
            matches = grid.match_patches(self._identity.matrix)
            if matches.is_matched.sum() >= parameters.min_match_count:
                return self._is_static(matches)
        return False

    def _is_static(self, matches: Matches) -> bool:
        """Return whether most of `matches`, measured at the identity, cannot gain from a transform."""
        parameters = self._parameters
        errors = matches.compute_errors(self._identity.matrix)
        ratios = self._compute_residuals(matches.peak_correlations) / self._compute_residuals(
            matches.correlations
        )
        is_near_peak = (errors < parameters.max_inlier_error) & (ratios > parameters.max_residual_ratio)
        is_static = is_near_peak | (errors < parameters.max_static_error)
        # Edges that are parallel to a shift do not reveal it, so each direction is judged separately.
        weights = self._compute_evidence(self._compute_residuals(matches.peak_correlations))
        metrics = matches.metrics * weights[:, None, None]
        static_metric, total_metric = metrics[is_static].sum(axis=0), metrics[matches.is_matched].sum(axis=0)
        margins = np.linalg.eigvalsh(static_metric - parameters.min_static_fraction * total_metric)
        return bool(margins.min() > 0)

    def _select_candidate(self) -> _Fit | None:
        """Return the candidate with the lowest residual, trying the cheap ones first."""
        best = None
        for candidates in self._generate_candidates():
            fits = [fit for fit in (best, *starmap(self._fit_candidate, candidates)) if fit]
            if len(fits) > 1:
                fits.sort(key=lambda fit: -self._score_matrix(fit.transform.matrix))
            best = fits[0] if fits else None
            if best and best.is_inlier.mean() >= self._parameters.conclusive_inlier_fraction:
                break
        return best

    def _generate_candidates(self) -> Iterator[list[tuple[Array, int]]]:
        """Yield increasingly expensive groups of matrices, each with the level at which to start."""
        pyramid, parameters = self._pyramid, self._parameters
        index, coarsest = pyramid.search_index, pyramid.level_count - 1
        search = GlobalSearch(pyramid.get_level(index), parameters)
        peaks = search.find_shifts()
        shifts = [peak.matrix for peak in peaks if peak.z_score > parameters.min_peak_z_score]
        candidates = [(matrix, index) for matrix in shifts]
        can_rotate = "rigid" in self._kinds
        if pyramid.dimension_count == 3:
            yield [
                *candidates,
                (search.find_volume_motion() if can_rotate else self._identity.matrix, coarsest),
            ]
            return
        yield candidates
        # A coarse level tolerates noise, and the rotations and deformations that weaken the peak.
        yield [(matrix, coarsest) for matrix in (self._identity.matrix, *shifts[:1])]
        distance = np.abs(peaks[0].matrix[:-1, -1] / pyramid.get_level(index).factors).max()
        is_near = distance <= parameters.max_conclusive_shift
        if not can_rotate or (is_near and peaks[0].z_score > parameters.conclusive_peak_z_score):
            return
        for find_matrix in (search.find_rotation, search.find_homography):
            if (matrix := find_matrix()) is not None and self._is_plausible(matrix):
                yield [(matrix, index)]
                yield [(matrix, coarsest)]

    def _is_plausible(self, matrix: Array) -> bool:
        """Return whether `matrix` neither mirrors, folds nor greatly distorts BEFORE."""
        sides = self._pyramid.get_level(0).before.sides
        corners = np.argwhere(np.ones((2,) * len(sides))) * sides
        divisors = corners @ matrix[-1, :-1] + matrix[-1, -1]
        limit = self._parameters.max_distortion
        if not (0 < divisors.max() < limit * divisors.min() and np.linalg.det(matrix) > 0):
            return False
        pixel_size = self._pyramid.pixel_size
        mapped = transform_points(matrix, sides / 2 + np.vstack([0 * sides, np.diag(1 / pixel_size)]))
        scales = np.linalg.svdvals((mapped[1:] - mapped[0]) * pixel_size)
        return bool(1 / limit < scales.min() and scales.max() < limit)

    def _fit_candidate(self, matrix: Array, start_index: int) -> _Fit | None:
        """Refine `matrix` down to the search level. Return the fit at the finest level that has one."""
        pyramid, patch_count = self._pyramid, self._parameters.check_patch_count
        fit = None
        for index in range(start_index, pyramid.search_index - 1, -1):
            fit = self._fit_level(fit.transform.matrix if fit else matrix, index, patch_count) or fit
        return fit

    def _refine_fit(self, fit: _Fit) -> _Fit:
        """Continue with more patches toward the full resolution, while that lowers the uncertainty."""
        patch_count = self._parameters.fit_patch_count
        fit = self._fit_level(fit.transform.matrix, fit.level_index, patch_count) or fit
        for index in reversed(range(fit.level_index)):
            finer = self._fit_level(fit.transform.matrix, index, patch_count)
            if finer is None or finer.compute_standard_error() > 2 * fit.compute_standard_error() + 0.01:
                break
            fit = finer
        return fit

    def _fit_level(self, matrix: Array, index: int, patch_count: int) -> _Fit | None:
        """Alternate matching and fitting at one level. Return None if too few patches agree."""
        parameters, grid = self._parameters, self._get_grid(index, patch_count)
        for _ in range(parameters.max_iteration_count):
            matches = grid.match_patches(matrix)
            if matches.is_matched.sum() < parameters.min_match_count:
                return None
            transform = fit_transform(matches, matrix, self._kinds, self._pyramid.pixel_size, parameters)
            is_inlier = matches.compute_errors(transform.matrix) < parameters.max_inlier_error
            if is_inlier.sum() < parameters.min_match_count or not self._is_plausible(transform.matrix):
                return None
            points = matches.points[is_inlier]
            steps = transform_points(transform.matrix, points) - transform_points(matrix, points)
            matrix = transform.matrix
            if np.abs(steps / grid.level.factors).max() < parameters.convergence_distance:
                break
        if is_inlier.sum() < parameters.min_inlier_fraction * matches.is_matched.sum():
            return None
        return _Fit(transform, grid, index, matches, is_inlier)

    def _score_matrix(self, matrix: Array) -> float:
        """Return the patches' mean mutual information, discounted for a small overlap.

        The coarsest level counts too: it shows what breaks a repeating pattern, and tolerates deformation.
        """
        score = 0.0
        for index in {self._pyramid.search_index, self._pyramid.level_count - 1}:
            matches = self._get_grid(index, self._parameters.check_patch_count).match_patches(matrix)
            information = -np.log(self._compute_residuals(matches.correlations).clip(max=1))
            overlap = max(matches.is_usable.mean(), 1 / len(information))
            score += float(information.mean() * overlap ** (self._parameters.overlap_exponent - 1))
        return score

    def _measure_spread(self, fit: _Fit) -> float:
        """Return the geometric mean extent of the inliers, relative to the image that they fill better."""
        level = self._pyramid.get_level(0)
        after_extent = np.ptp(self._pyramid.valid_bounds[1], axis=0) * level.after.sides
        spreads = [
            np.prod(np.ptp(points[fit.is_inlier], axis=0) / extent)
            for points, extent in (
                (fit.matches.points, level.before.sides),
                (fit.matches.targets, after_extent),
            )
        ]
        return float(max(spreads) ** (1 / len(after_extent)))

    def _is_improvement(self, fit: _Fit) -> bool:
        """Return whether the transform clearly lowers the residual of many patches and raises few."""
        parameters = self._parameters
        original, registered = map(fit.grid.match_patches, (self._identity.matrix, fit.transform.matrix))
        if self._is_static(original):
            return False
        is_informative = (
            np.maximum(original.correlations, registered.correlations) >= parameters.min_correlation
        )
        ratios = self._compute_residuals(registered.correlations) / self._compute_residuals(
            original.correlations
        )
        ratios = ratios[is_informative & registered.is_usable]
        improved, worsened = (
            self._compute_evidence(values[values < parameters.max_residual_ratio])
            for values in (ratios, 1 / ratios)
        )
        # Noise-free content that is identical in both images shows that the frame did not move.
        is_identical = original.correlations > 1 - 1e-6
        is_broken = registered.is_usable & (registered.correlations < parameters.max_residual_ratio)
        return bool(
            len(improved) >= max(parameters.min_match_count, parameters.min_improved_fraction * len(ratios))
            and worsened.sum() <= parameters.max_worsened_ratio * improved.sum()
            and not (is_identical & is_broken).any()
        )

    def _compute_evidence(self, ratios: Array) -> Array:
        """Return weights for patches whose residual falls by `ratios`. Fixed-pattern noise has little."""
        return np.asarray(-np.log(ratios.clip(self._parameters.saturated_residual_ratio, 1)))

    def _compute_residuals(self, correlations: Array) -> Array:
        return np.asarray(1 + self._parameters.residual_floor - np.square(correlations))

    def _get_grid(self, index: int, patch_count: int) -> PatchGrid:
        if (index, patch_count) not in self._grids:
            level, bounds = self._pyramid.get_level(index), self._pyramid.valid_bounds[0]
            self._grids[index, patch_count] = PatchGrid(level, patch_count, bounds, self._parameters)
        return self._grids[index, patch_count]
