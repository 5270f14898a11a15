"""The value of the `--pixel-size` option."""

import math
import re
from typing import NamedTuple

from brightcli.errors import ParameterError
from brightcli.spatial.spacing import Spacing
from brightcli.spatial.units import METERS_PER_UNIT, UNIT_SPELLINGS

_NUMBER_AND_UNIT = re.compile(r"\s*(?P<number>.*?)\s*(?P<unit>[^\W\d]*)\s*", re.DOTALL)


class PixelSizeOption(NamedTuple):
    """A parsed `--pixel-size`: one size for all axes, (x, y) or (x, y, z), in `unit`."""

    sizes: tuple[float, ...]
    unit: str

    def to_spacing(self, plane_count: int, name: str) -> Spacing:
        """Return the spacing of the image `name`. The z size of a 2-D image is its thickness.

        Raises:
            ParameterError: The image is a volume, and only (x, y) is specified.
        """
        if len(self.sizes) == 2 and plane_count > 1:
            raise ParameterError("is a volume, so --pixel-size needs X,Y,Z, as in 0.5,0.5,3mm", name)
        sizes = self.sizes * (3 if plane_count > 1 else 2) if len(self.sizes) == 1 else self.sizes
        return Spacing.from_xyz(sizes, self.unit)


def parse_pixel_size(text: str) -> PixelSizeOption:
    """Parse text such as "0.5,0.5,3mm". The unit is case-sensitive, and may follow each number.

    Raises:
        ParameterError: `text` does not have one to three positive numbers and exactly one known unit.
    """
    matches = [match for part in text.split(",") if (match := _NUMBER_AND_UNIT.fullmatch(part))]
    try:
        sizes = [float(match["number"]) for match in matches]
    except ValueError:
        sizes = []
    if not (1 <= len(sizes) <= 3 and all(0 < size < math.inf for size in sizes)):
        raise ParameterError(
            f"--pixel-size takes positive X,Y[,Z] and a unit, as in 0.5,0.5,3mm, not {text!r}"
        )
    unit_lengths = {UNIT_SPELLINGS.get(match["unit"]) for match in matches if match["unit"]}
    if len(unit_lengths) != 1 or (unit_length := unit_lengths.pop()) is None:
        raise ParameterError(f"--pixel-size {text} needs one unit, out of {', '.join(METERS_PER_UNIT)}")
    return PixelSizeOption(tuple(size * unit_length.value for size in sizes), unit_length.unit)
