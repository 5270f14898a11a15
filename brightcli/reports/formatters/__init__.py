"""Presents a report as a summary, a table row and a rank on the batch page."""

from typing import Any

from brightcli.reports.formatters.base import Formatter
from brightcli.reports.report import Report


def create_formatter(report: Report[Any]) -> Formatter[Any]:
    """Return the formatter of `report`. Only the modules of its command are imported."""
    match report.command:
        case "normalize":
            from brightcli.reports.formatters.fits import FitFormatter

            return FitFormatter(report.results)
        case "subtract" | "fuse":
            from brightcli.reports.formatters.maps import MapFormatter

            return MapFormatter(report.results)
        case "threshold" | "detect":
            from brightcli.reports.formatters.masks import MaskFormatter

            return MaskFormatter(report.results)
    raise AssertionError(f"no formatter for the command {report.command!r}")
