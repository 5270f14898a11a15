"""Reads coefficients back from a report of `normalize`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Self, get_args

from brightcli.engine.normalization.bands import match_channels
from brightcli.engine.normalization.result import ChannelFit, ImageFit
from brightcli.engine.normalization.settings import OutputType
from brightcli.errors import BrightcliError, Parameter
from brightcli.reports.serialization import parse_record, read_json

_INVALID_REPORT_MESSAGE = "not a normalize report: expected coefficients with channel, a and b"


@dataclass(frozen=True, kw_only=True)
class _Coefficient:
    image: object = None
    frame: int | None = None
    channel: int
    channel_name: str | None = None
    a: float
    b: float


@dataclass(frozen=True, kw_only=True)
class _Settings:
    dtype: str | None = None
    local: float | None = None
    bayer_pattern: str | None = None


@dataclass(frozen=True, kw_only=True)
class _Document:
    """The keys that are needed, so that a file written by hand can omit the others."""

    coefficients: list[_Coefficient]
    settings: _Settings = field(default_factory=_Settings)


class StoredFits:
    """The coefficients in the JSON object `document`, indexed by image. `name` identifies it in messages.

    Attributes:
        dtype: The output type, if the report names one.

    Raises:
        BrightcliError: `document` has no finite coefficients, or is the report of a local fit.
    """

    def __init__(self, document: object, name: str) -> None:
        try:
            stored = parse_record(_Document, document)
            is_finite = all(
                math.isfinite(record.a) and math.isfinite(record.b) for record in stored.coefficients
            )
        except ValueError, OverflowError:
            is_finite = False
        if not is_finite:
            raise BrightcliError(_INVALID_REPORT_MESSAGE, name)
        if stored.settings.local is not None:
            raise BrightcliError(
                t"the coefficients of {Parameter('local')} vary with position and are not stored; "
                t"fit each image to the reference instead",
                name,
            )
        self.dtype = stored.settings.dtype if stored.settings.dtype in get_args(OutputType) else None
        self._name, self._bayer_pattern = name, stored.settings.bayer_pattern
        self._records_by_image: dict[str | None, list[_Coefficient]] = {}
        for record in stored.coefficients:
            key = None if record.image is None else str(record.image)
            self._records_by_image.setdefault(key, []).append(record)

    @property
    def is_joint(self) -> bool:
        """Whether every coefficient belongs to a named image."""
        return bool(self._records_by_image) and None not in self._records_by_image

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the coefficients in the report at `path`. Raise `BrightcliError` if it is unreadable."""
        try:
            document = read_json(path)
        except OSError as error:
            raise BrightcliError(f"cannot be read: {error.strerror}", str(path)) from None
        except ValueError:
            raise BrightcliError(_INVALID_REPORT_MESSAGE, str(path)) from None
        return cls(document, str(path))

    def select_fits(
        self, image_name: str, channel_names: Sequence[str] | None = None, bayer_pattern: str | None = None
    ) -> list[ImageFit]:
        """Return the fit of each frame of an image.

        Args:
            image_name: Selects the image in a joint report.
            channel_names: The image's channels, which are matched by name if the report has names.
            bayer_pattern: The image's pattern, which replaces the pattern in the report of a mosaic.

        Raises:
            BrightcliError: The report has no coefficients for the image or its channels.
        """
        records = self._records_by_image.get(image_name) or self._records_by_image.get(None)
        if not records:
            raise BrightcliError(f"has no coefficients for an image named {image_name}", self._name)
        pattern = self._bayer_pattern and (bayer_pattern or self._bayer_pattern)
        fits = []
        for _, frame_records in groupby(records, lambda record: record.frame):
            channels = sorted(frame_records, key=lambda record: record.channel)
            lines = tuple(ChannelFit(a=channel.a, b=channel.b) for channel in channels)
            stored_names = [channel.channel_name or "" for channel in channels]
            order = match_channels(
                channel_names, stored_names if all(stored_names) else None, image_name, self._name
            )
            fits.append(ImageFit(lines, bayer_pattern=pattern).select_channels(order))
        return fits
