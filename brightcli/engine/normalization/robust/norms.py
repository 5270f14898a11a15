"""The weight function of the M-estimator."""

from brightcli.blocks import Array
from brightcli.structures import internal_dataclass


@internal_dataclass
class TukeyBiweight:
    """Tukey's biweight.

    Attributes:
        cutoff: Residuals beyond this many standard deviations get zero weight.
        consistency_factor: The weighted variance of standard normal residuals, which depends on `cutoff`.
    """

    cutoff: float = 3.5
    consistency_factor: float = 0.715

    def compute_weights(self, squared_residuals: Array, variances: Array) -> Array:
        """Return a weight from 0 to 1 for each pixel, given its squared residual and its noise variance."""
        weights: Array = -1 / (self.cutoff**2 * variances)
        weights *= squared_residuals
        weights += 1
        weights.clip(0, 1, out=weights)
        weights *= weights
        return weights
