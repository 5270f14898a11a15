"""The tuning constants of registration."""

from brightcli.structures import internal_dataclass


@internal_dataclass
class RegistrationParameters:
    """Lengths are in pixels of the current pyramid level. Pairs of values are for 2-D and 3-D.

    A patch's residual is 1 - r^2, where r is the correlation of its band-passed images.

    Attributes:
        max_channel_count: The number of channels whose mean is registered.
        min_plane_count: A thinner stack is registered in 2-D, by the mean of its planes.
        max_loaded_pixel_count: Larger levels are read patch by patch.
        min_level_side: The coarsest level has at least this geometric mean side.
        patch_side: The side of a patch, unless the image is small.
        min_patch_side: A smaller image is not registered.
        check_patch_count: The number of patches that check an alignment or rank a candidate.
        fit_patch_count: The number of patches to which the result is fitted.
        max_check_factor: An alignment is confirmed at no coarser level than this.
        band_sigmas: The two Gaussians whose difference is the band-pass filter.
        min_valid_fraction: A patch or a binned pixel with fewer valid pixels is not used.
        min_correlation: A patch with a lower peak is not matched.
        min_match_count: The number of patches that must agree.
        max_static_error: A patch that is displaced by less is aligned.
        max_inlier_error: A patch that is this close to a transform agrees with it.
        residual_floor: Added to every residual, since interpolation is no more accurate.
        max_residual_ratio: A residual is clearly lower than another below this ratio.
        saturated_residual_ratio: A patch's evidence does not grow below this ratio.
        min_static_fraction: If this fraction of the matches is aligned, in every direction, so is the pair.
        min_inlier_fraction: The fraction of the matches that must agree with a transform.
        min_improved_fraction: The fraction of the matches whose residual it must clearly lower.
        max_worsened_ratio: The evidence of the patches whose residual it clearly raises, relative to theirs.
        min_spread: The mean extent of the agreeing patches, relative to the image. Less is a moved object.
        max_distortion: The limit on a transform's scale, on its inverse, and on its ratio between corners.
        robust_scales: The scale of the Cauchy loss in successive iterations of a fit.
        error_sigma_range: The limits on the estimated standard error of a match.
        max_squared_z_score: The cost of an outlier, when models are compared.
        parameter_penalty: The cost of each parameter of a model.
        max_iteration_count: The limit on cycles of matching and fitting at one level.
        convergence_distance: A cycle that moves no patch further is the last.
        integer_tolerance: A transform this close to an integer shift or flip is rounded to it.
        max_search_pixel_count: The size of the level at which candidates are generated and ranked.
        peak_count: The number of phase correlation peaks that become candidates.
        min_peak_z_score: A lower peak does not. The maximum for unrelated images is about 5.
        min_relative_peak_height: Nor does a lower peak, relative to the highest.
        conclusive_peak_z_score: A peak this significant, near zero, makes a search for rotations unnecessary.
        max_conclusive_shift: The distance from zero within which it must lie.
        conclusive_inlier_fraction: The search ends at a candidate with which this fraction of patches agrees.
        overlap_exponent: A candidate's score is multiplied by this power of its overlap.
        max_keypoint_count: The number of SIFT keypoints of each image.
        min_keypoint_contrast: SIFT's contrast threshold, low enough for images with little texture.
        max_descriptor_ratio: Lowe's limit on the ratio of the two smallest descriptor distances.
        max_keypoint_error: The inlier threshold of the keypoints' homography.
        volume_sample_count: The number of voxels in the search for a 3-D rotation.
        volume_blur_fractions: The successive blurs of that search, relative to the volume's half diagonal.
    """

    max_channel_count: int = 4
    min_plane_count: int = 12
    max_loaded_pixel_count: int = 1 << 21
    min_level_side: tuple[int, int] = (90, 24)
    patch_side: tuple[int, int] = (48, 24)
    min_patch_side: int = 12
    check_patch_count: int = 49
    fit_patch_count: int = 121
    max_check_factor: int = 4
    band_sigmas: tuple[float, float] = (1.0, 2.5)
    min_valid_fraction: float = 0.5
    min_correlation: float = 0.45
    min_match_count: int = 6
    max_static_error: float = 0.3
    max_inlier_error: float = 1.0
    residual_floor: float = 0.002
    max_residual_ratio: float = 0.8
    saturated_residual_ratio: float = 0.3
    min_static_fraction: float = 0.6
    min_inlier_fraction: float = 0.5
    min_improved_fraction: float = 0.33
    max_worsened_ratio: float = 0.08
    min_spread: tuple[float, float] = (0.5, 0.35)
    max_distortion: float = 5.0
    robust_scales: tuple[float, ...] = (8.0, 3.0, 1.5, 0.8, 0.5, 0.4, 0.3)
    error_sigma_range: tuple[float, float] = (0.04, 0.4)
    max_squared_z_score: float = 9.0
    parameter_penalty: float = 10.0
    max_iteration_count: int = 4
    convergence_distance: float = 0.25
    integer_tolerance: float = 0.05
    max_search_pixel_count: int = 1 << 19
    peak_count: int = 3
    min_peak_z_score: float = 5.5
    min_relative_peak_height: float = 0.5
    conclusive_peak_z_score: float = 12.0
    max_conclusive_shift: float = 4.0
    conclusive_inlier_fraction: float = 0.35
    overlap_exponent: float = 0.25
    max_keypoint_count: int = 2000
    min_keypoint_contrast: float = 0.005
    max_descriptor_ratio: float = 0.8
    max_keypoint_error: float = 3.0
    volume_sample_count: int = 6000
    volume_blur_fractions: tuple[float, ...] = (0.05, 0.02)
