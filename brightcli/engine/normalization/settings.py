"""The options of a brightness fit, validated once for the command line and the Python API."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from brightcli.errors import InterfaceText, Parameter, require
from brightcli.settings import TransformKind

# Typer and `get_args` read these aliases at run time, so they are not `type` statements.
Method = Literal["ols", "robust", "orthogonal", "irmad", "moments", "contrast"]
Mode = Literal["pair", "per-frame", "joint"]
OutputType = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"]

MIN_LOCAL_SIZE = 3
JOINT_MODE_TERM = InterfaceText("--joint", "`normalize_joint`")


@dataclass(frozen=True, kw_only=True)
class NormalizeSettings:
    """The options of `normalize`. An invalid value or combination raises `ParameterError`.

    Attributes:
        mode: Whether the target is a reference image, one frame of a stack, or a latent image.
        method: The estimator of the line; see `resolved_method` for the default.
        paper: Whether the published algorithm is used: least squares that includes clipped pixels.
        weight_by_reference: Whether each pixel is weighted by its value in the reference.
        ignore_below: Pixels whose reference value is lower are excluded from the fit.
        ignore_above: Pixels whose reference value is higher are excluded from the fit. In joint mode,
            both bounds apply to the values of each image.
        local: The distance in pixels over which the gain and offset vary; None for one line.
        align: Whether the reference is registered to the image by content, for the fit only.
        transform: The most general model of that registration. Setting it implies `align`.
        bayer_pattern: The colors of the first 2 x 2 pixels if the images are Bayer mosaics, such as "RGGB".
    """

    mode: Mode = "pair"
    method: Method | None = None
    paper: bool = False
    weight_by_reference: bool = False
    ignore_below: float | None = None
    ignore_above: float | None = None
    local: float | None = None
    align: bool = False
    transform: TransformKind | None = None
    bayer_pattern: str | None = None

    def __post_init__(self) -> None:
        method, paper = Parameter("method", self.method), Parameter("paper", True)
        require(
            self.method is None or self.method in get_args(Method),
            t"{Parameter('method')} must be one of {', '.join(get_args(Method))}, got {self.method!r}",
        )
        require(
            not self.paper or self.method in (None, "ols"),
            t"{paper} selects least squares, so it cannot be combined with {method}",
        )
        for name, value in (("ignore_below", self.ignore_below), ("ignore_above", self.ignore_above)):
            require(
                value is None or math.isfinite(value),
                t"{Parameter(name)} must be a finite number, got {value}",
            )
        if self.ignore_below is not None and self.ignore_above is not None:
            require(
                self.ignore_below < self.ignore_above,
                t"{Parameter('ignore_below')} must be less than {Parameter('ignore_above')}, "
                t"got {self.ignore_below:g} and {self.ignore_above:g}",
            )
        if self.local is not None:
            local = Parameter("local")
            require(
                MIN_LOCAL_SIZE <= self.local < math.inf,
                t"{local} must be at least {MIN_LOCAL_SIZE} pixels and finite, got {self.local:g}",
            )
            require(not self.paper, t"{paper} fits one line, so it cannot be combined with {local}")
            require(self.mode == "pair", t"{local} requires a reference image")
        require(
            self.mode == "pair" or not self.registers_reference,
            t"{Parameter('align', True)} and {Parameter('transform')} require a reference image",
        )
        if self.mode == "joint":
            for is_set, parameter in (
                (self.paper, paper),
                (self.method not in (None, "ols", "moments"), method),
                (self.weight_by_reference, Parameter("weights", "reference")),
            ):
                require(not is_set, t"{parameter} requires a reference image, but {JOINT_MODE_TERM} has none")

    @property
    def registers_reference(self) -> bool:
        """Whether `align` or `transform` is set."""
        return self.align or self.transform is not None

    @property
    def resolved_method(self) -> Method:
        """`method` or its default: "contrast" in per-frame mode without `paper`, otherwise "ols"."""
        return self.method or ("contrast" if self.mode == "per-frame" and not self.paper else "ols")

    @property
    def pairs_pixels(self) -> bool:
        """Whether the method compares corresponding pixels, as opposed to the images' distributions."""
        return self.resolved_method not in ("moments", "contrast")
