"""The tuning constants of the robust fit."""

from dataclasses import field

from brightcli.engine.normalization.line_search import LineSearchParameters
from brightcli.engine.normalization.robust.norms import TukeyBiweight
from brightcli.engine.normalization.robust.photometry import PhotometryParameters
from brightcli.structures import internal_dataclass


@internal_dataclass
class RobustParameters:
    """The tuning constants of `fit_robust_line`.

    Attributes:
        norm: The weight function.
        line_search: The constants of the search for the initial line.
        photometry: The constants of the fit to compact sources, which takes precedence if there are any.
        sample_size: The number of pixels in the iteration. The final step uses all pixels.
        max_iteration_count: The iteration limit.
        tolerance: The fit has converged when the line moves by less than this fraction of the residual
            scale, and the scale changes by less than this fraction.
        bin_quantiles: The edges of the intensity bins, which are narrower in the tails.
        max_noise_slope: A bin's scale may exceed the typical scale by this fraction of the bin's distance
            from the median intensity. Without this bound, a bin of only outliers would treat them as noise.
        prior_pixel_count: Each bin's variance is shrunk toward the typical variance with this weight.
        max_background_iqr: The image has a uniform background if the interquartile range of the inlier
            intensities is less than this multiple of the residual scale.
        background_iqr_multiple: The background extends at least this many interquartile ranges from the
            median intensity.
        min_feature_count: A background is downweighted only if this many feature pixels lie near the line.
    """

    norm: TukeyBiweight = field(default_factory=TukeyBiweight)
    line_search: LineSearchParameters = field(default_factory=LineSearchParameters)
    photometry: PhotometryParameters = field(default_factory=PhotometryParameters)
    sample_size: int = 1 << 15
    max_iteration_count: int = 100
    tolerance: float = 0.005
    bin_quantiles: tuple[float, ...] = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.98, 0.995)
    max_noise_slope: float = 0.05
    prior_pixel_count: float = 8
    max_background_iqr: float = 1.5
    background_iqr_multiple: float = 4
    min_feature_count: int = 16
