"""Compare images: match their brightness, map change as calibrated p-values, and measure it."""

from typing import TYPE_CHECKING

from brightcli.version import __version__ as __version__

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

if TYPE_CHECKING:
    from brightcli.api import (
        BrightcliError,
        Coefficients,
        JointResult,
        MapResult,
        MaskResult,
        NormalizeResult,
        Region,
        apply_coefficients,
        detect,
        fuse,
        normalize,
        normalize_frames,
        normalize_joint,
        subtract,
        threshold,
    )
else:
    # The API is imported on first use, so that it adds nothing to the start-up of the command line.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'brightcli' has no attribute {name!r}")
        from brightcli import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
