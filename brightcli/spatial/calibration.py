"""The mapping from pixel counts and indices to physical sizes and world coordinates."""

from brightcli.spatial.georeference import Georeference, PointFunction
from brightcli.spatial.spacing import Spacing
from brightcli.structures import internal_dataclass

PIXEL_UNIT = "px"


@internal_dataclass
class PixelCalibration:
    """How measurements of an image are reported.

    Attributes:
        spacing: The pixel size. Without it, sizes are in pixels.
        georeference: The mapping to world coordinates.
        compute_pixel_areas: If the area of a pixel varies, returns it in `volume_unit` at (z, y, x) indices
            [N, 3]. `spacing` is then that of the central pixel.
    """

    spacing: Spacing | None = None
    georeference: Georeference | None = None
    compute_pixel_areas: PointFunction | None = None

    @property
    def pixel_size(self) -> tuple[float, ...] | None:
        """(x, y) or (x, y, z) in `unit`, if known."""
        return self.spacing.xyz if self.spacing else None

    @property
    def unit(self) -> str:
        """The unit of length."""
        return self.spacing.unit if self.spacing else PIXEL_UNIT

    @property
    def pixel_volume(self) -> float:
        """The area or volume of one pixel, in `volume_unit`."""
        return self.spacing.pixel_volume if self.spacing else 1

    @property
    def volume_unit(self) -> str:
        """The unit of areas or volumes."""
        return self.spacing.volume_unit if self.spacing else PIXEL_UNIT
