"""Presents the results of `normalize`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import override

from brightcli.engine.normalization.frames import format_ranges
from brightcli.engine.normalization.result import ChannelFit
from brightcli.reports.fits import (
    FitResults,
    compute_gain_deviation,
    find_varying_keys,
    format_record_label,
)
from brightcli.reports.formatters.base import Formatter
from brightcli.reports.text import Summary, format_count, format_number, format_percent

MAX_LISTED_FIT_COUNT = 16


class FitFormatter(Formatter[FitResults]):
    """Gives each fitted line and its goodness of fit."""

    @override
    def format_summary(self) -> Summary:
        records = self.results.coefficients
        if len(records) == 1:
            headline, rows = _format_equation(records[0].fit), _format_quality_rows(records[0].fit)
        else:
            low, high = map(format_number, self._compute_gain_range())
            headline = f"{format_count(len(records), 'fit')}, gains from {low} to {high}"
            rows = list(self._iter_fit_rows())
        return Summary(headline, [*rows, *self._iter_total_rows()])

    @override
    def format_table_row(self) -> dict[str, object]:
        """Return each channel's columns, numbered if there are several; for a series, the gain range."""
        records = self.results.coefficients
        cells: dict[str, object] = {}
        if (last_frame := records[-1].frame) is not None:
            low, high = self._compute_gain_range()
            cells = {"frames": last_frame + 1, "a_min": low, "a_max": high}
        else:
            for record in records:
                suffix = f"_{record.channel}" if len(records) > 1 else ""
                for name in ("a", "b", "r2", "rmse_before", "rmse_after"):
                    cells[name + suffix] = getattr(record.fit, name)
        fitted_count, excluded_count, clipped_count = self._count_pixels()
        if records[0].noise is not None:
            cells["noise"] = max(record.noise or 0 for record in records)
        if self.results.gate.passed is not None:
            cells = {"passed": self.results.gate.passed} | cells
        return cells | {"pixels": fitted_count, "excluded": excluded_count, "clipped": clipped_count}

    @override
    def compute_change_score(self) -> float:
        return max(map(compute_gain_deviation, self._compute_gain_range()))

    @override
    def select_member(self, name: str) -> FitResults:
        records = [record for record in self.results.coefficients if record.image == name]
        return replace(self.results, coefficients=records, outliers=None).evaluate_gate()

    def _compute_gain_range(self) -> tuple[float, float]:
        gains = [record.fit.a for record in self.results.coefficients]
        return min(gains), max(gains)

    def _count_pixels(self) -> tuple[int, int, int]:
        """Return the numbers of fitted, excluded and clipped values over all records."""
        records = self.results.coefficients
        return (
            sum(record.fit.pixels for record in records),
            sum(record.fit.excluded for record in records),
            sum(record.clipped for record in records),
        )

    def _iter_fit_rows(self) -> Iterator[tuple[str, str]]:
        """Yield a row for each fit, labeled by those of image, frame and channel that vary."""
        records = self.results.coefficients
        keys = find_varying_keys(records)
        for record in records[:MAX_LISTED_FIT_COUNT]:
            label = format_record_label(record, keys)
            quality = map(" ".join, _format_quality_rows(record.fit))
            yield label, "   ".join([_format_equation(record.fit), *quality])
        if len(records) > MAX_LISTED_FIT_COUNT:
            yield "and", f"{len(records) - MAX_LISTED_FIT_COUNT:,} more in the report"

    def _iter_total_rows(self) -> Iterator[tuple[str, str]]:
        results = self.results
        fitted_count, excluded_count, clipped_count = self._count_pixels()
        if method := results.settings.method:
            count = max((record.convergence.iterations for record in results.convergence), default=0)
            yield "method", f"{method}, {format_count(count, 'iteration')}" if count else method
        if size := results.settings.local:
            yield "local", f"gain and offset vary over {size:g} pixels; the line above is the global fit"
        transforms = filter(None, results.frame_transforms or [results.transform])
        if kinds := dict.fromkeys(transform.kind for transform in transforms):
            yield "reference resampled", f"for the fit ({', '.join(kinds)})"
        if results.reference_frames:
            yield "reference frame", format_ranges(results.reference_frames)
        if results.blank_frames:
            yield "blank, left unchanged", format_ranges(results.blank_frames)
        if excluded_count:
            percent = format_percent(excluded_count / (fitted_count + excluded_count))
            yield "excluded from the fit", f"{percent} of the valid pixels"
        if clipped_count:
            yield f"clipped to {results.settings.dtype}", format_count(clipped_count, "value")
        if results.outliers:
            yield "outliers", ", ".join(results.outliers)
        if results.gate.passed is not None:
            yield "gate", "passed" if results.gate.passed else "failed"


def _format_equation(fit: ChannelFit) -> str:
    return f"{fit.a:z.6g} * image {'-' if fit.b < 0 else '+'} {abs(fit.b):.6g}"


def _format_quality_rows(fit: ChannelFit) -> list[tuple[str, str]]:
    if not math.isfinite(fit.r2):
        return []
    errors = f"{format_number(fit.rmse_before)} -> {format_number(fit.rmse_after)}"
    return [("r2", f"{fit.r2:z.4f}"), ("rmse", errors)]
