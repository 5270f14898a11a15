"""The Python API: the operations of the commands on NumPy arrays, computed by the same engine."""

from brightcli.api.change import detect, fuse, subtract, threshold
from brightcli.api.normalization import apply_coefficients, normalize, normalize_frames, normalize_joint
from brightcli.api.results import Coefficients, JointResult, MapResult, MaskResult, NormalizeResult
from brightcli.errors import BrightcliError
from brightcli.reports.regions import Region

__all__ = [
    "BrightcliError",
    "Coefficients",
    "JointResult",
    "MapResult",
    "MaskResult",
    "NormalizeResult",
    "Region",
    "apply_coefficients",
    "detect",
    "fuse",
    "normalize",
    "normalize_frames",
    "normalize_joint",
    "subtract",
    "threshold",
]
