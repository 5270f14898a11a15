"""The results of the Python API: the values of the commands' reports, and the arrays."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any, override

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from brightcli.blocks import Array, Mask
from brightcli.engine.normalization.result import ChannelFit, Convergence
from brightcli.engine.registration.alignment import AppliedTransform
from brightcli.provenance import Provenance
from brightcli.reports.fits import FitSettingsRecord
from brightcli.reports.maps import MapStatistics
from brightcli.reports.masks import FrameMeasurement, Measurement
from brightcli.reports.report import SCHEMA_VERSION, GateResult
from brightcli.reports.serialization import convert_to_json_types, format_json
from brightcli.version import __version__


class Result(ABC):
    """Base of the results, which convert to the JSON report of their command."""

    def to_dict(self) -> dict[str, Any]:
        """Return the report in the types of JSON, without arrays and without the keys that describe files."""
        header = {"schema": SCHEMA_VERSION, "version": __version__}
        document: dict[str, Any] = convert_to_json_types(header | self._get_report_values())
        return document

    def to_json(self) -> str:
        """Return `to_dict()` as one line of strict JSON, like `--json`."""
        return format_json(self.to_dict())

    @abstractmethod
    def _get_report_values(self) -> dict[str, object]:
        """Return the report's keys after `schema` and `version`, with unconverted values."""


def _select_fields(record: object, record_type: Any) -> dict[str, object]:
    """Return the values of the fields that `record` inherits from the dataclass `record_type`."""
    return {item.name: getattr(record, item.name) for item in fields(record_type)}


@dataclass(frozen=True, kw_only=True)
class Coefficients(ChannelFit):
    """The gain `a` and offset `b` of one channel. `clipped` counts values outside the output type's range."""

    channel: int
    frame: int = 0
    clipped: int


@dataclass(frozen=True, kw_only=True)
class NormalizeResult(Result):
    """The result of `normalize`, `normalize_frames` or `apply_coefficients`. It converts to its `image`.

    Attributes:
        image: `a * image + b`, in the layout of the input.
        difference: If requested, the result before rounding and clipping minus the reference, as float32.
        settings: The options with their defaults resolved, such as the `reference_frame` of a series.
        transform: From the pixels of the reference to those of the image, if the reference was registered.
        blank_frames: For `normalize_frames`, the indices of the frames that were left unchanged.
        coefficients: One entry for each channel of each frame.
        convergence: One entry for each frame that an iterative method fitted.
        warnings: The text of each warning that was issued.
    """

    image: Array = field(repr=False)
    difference: Array | None = field(default=None, repr=False)
    settings: FitSettingsRecord = field(repr=False)
    transform: AppliedTransform | None = None
    blank_frames: tuple[int, ...] | None = None
    coefficients: list[Coefficients]
    convergence: list[Convergence]
    warnings: tuple[str, ...]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        has_invalid_pixels = np.ma.is_masked(self.image)
        image = np.ma.filled(self.image.astype(float), np.nan) if has_invalid_pixels else self.image
        return np.array(image, dtype, copy=copy)

    @override
    def _get_report_values(self) -> dict[str, object]:
        is_series = any(record.frame for record in self.coefficients)
        coefficients = [
            {name: value for name, value in vars(record).items() if is_series or name != "frame"}
            for record in self.coefficients
        ]
        stack_values = {
            "reference_frames": [self.settings.reference_frame],
            "blank_frames": self.blank_frames,
        }
        return {
            "command": "normalize",
            "settings": self.settings,
            "warnings": self.warnings,
            **vars(GateResult()),
            "coefficients": coefficients,
            "convergence": self.convergence,
            **({"transform": self.transform} if self.transform else {}),
            **(stack_values if self.blank_frames is not None else {}),
        }


@dataclass(frozen=True, kw_only=True)
class JointResult(Result):
    """The result of `normalize_joint`.

    Attributes:
        results: One for each image, in their order.
        latent: The latent image, in the common brightness.
        outliers: The indices of the images whose residuals are far larger than the median image's.
        warnings: The text of each warning about the set or about one image.
    """

    results: list[NormalizeResult]
    latent: Array = field(repr=False)
    outliers: tuple[int, ...]
    warnings: tuple[str, ...]

    @override
    def _get_report_values(self) -> dict[str, object]:
        coefficients = [
            {"image": index, **record}
            for index, result in enumerate(self.results)
            for record in result.to_dict()["coefficients"]
        ]
        return {
            "command": "normalize",
            "settings": self.results[0].settings,
            "warnings": self.warnings,
            **vars(GateResult()),
            "coefficients": coefficients,
            "convergence": [record for result in self.results for record in result.convergence],
            "outliers": self.outliers,
        }


@dataclass(frozen=True, kw_only=True, eq=False)
class MapResult(NDArrayOperatorsMixin, MapStatistics, Result):
    """The result of `subtract` or `fuse`. Operators, ufuncs and indexing apply to `map`, and return arrays.

    Attributes:
        command: The name of the function that returned it.
        settings: Its options, with their defaults resolved.
        map: The p-values, as float32 in (0, 1], and NaN where invalid.
        difference: With `difference=True`, `after` minus its prediction, in the layout of `after`.
        channel_axis: The channel axis of `map`; None unless it was made with `per_channel`.
        provenance: How the map was made. `fuse` and `threshold` read it if passed the result itself.
        warnings: The text of each warning that was issued.
    """

    command: str
    settings: dict[str, object] = field(repr=False)
    map: Array = field(repr=False)
    difference: Array | None = field(repr=False)
    channel_axis: int | None
    provenance: Provenance
    warnings: tuple[str, ...]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.map, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        def get_array(operand: object) -> object:
            return operand.map if isinstance(operand, MapResult) else operand

        if "out" in kwargs:
            kwargs["out"] = tuple(map(get_array, kwargs["out"]))
        return getattr(ufunc, method)(*map(get_array, inputs), **kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self.map[index]

    def __len__(self) -> int:
        return len(self.map)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `map`."""
        return tuple(self.map.shape)

    @override
    def _get_report_values(self) -> dict[str, object]:
        statistics = _select_fields(self, MapStatistics)
        header = {"command": self.command, "settings": self.settings, "warnings": self.warnings}
        return {**header, **statistics, "frames": [statistics]}


@dataclass(frozen=True, kw_only=True)
class MaskResult(Measurement, Result):
    """The result of `threshold` or `detect`. It converts to its `mask` as an array.

    Attributes:
        command: The name of the function that returned it.
        settings: Its options, with their defaults resolved.
        mask: True where a pixel is flagged.
        labels: The label of each pixel's region: 1 for the largest, and 0 outside all regions.
        map: The p-value map that was thresholded.
        difference: With `difference=True`, `after` minus its prediction, in the layout of `after`.
        table: All regions, as the columns of the regions CSV. `regions` has only the largest 100.
        warnings: The text of each warning that was issued.
    """

    command: str
    settings: dict[str, object] = field(repr=False)
    mask: Mask = field(repr=False)
    labels: Array = field(repr=False)
    map: Array = field(repr=False)
    difference: Array | None = field(repr=False)
    table: dict[str, Array] = field(repr=False)
    warnings: tuple[str, ...]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.mask, dtype, copy=copy)

    @override
    def _get_report_values(self) -> dict[str, object]:
        return {
            "command": self.command,
            "settings": self.settings,
            "warnings": self.warnings,
            **vars(GateResult()),
            **_select_fields(self, Measurement),
            "crs": None,
            "frames": [_select_fields(self, FrameMeasurement)],
        }
