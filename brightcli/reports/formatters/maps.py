"""Presents the results of `subtract` and `fuse`."""

from typing import override

from brightcli.reports.formatters.base import Formatter, format_alignment_cells, iter_alignment_rows
from brightcli.reports.maps import MapResults
from brightcli.reports.text import Summary, format_percent


class MapFormatter(Formatter[MapResults]):
    """Compares the empirical CDF of a map with the uniform distribution."""

    @override
    def format_summary(self) -> Summary:
        total = self.results.total
        cdf = ", ".join(f"{level}: {format_percent(fraction)}" for level, fraction in total.flatness.items())
        return Summary(
            f"{format_percent(total.significant_fraction)} of the pixels have p <= 0.001; "
            "0.1% is expected under no change",
            [
                ("valid pixels", f"{total.valid_pixels:,}"),
                ("excluded as changed", format_percent(total.excluded_fraction)),
                ("empirical CDF", cdf),
                *iter_alignment_rows(self.results.frames),
            ],
        )

    @override
    def format_table_row(self) -> dict[str, object]:
        total = self.results.total
        return {
            "valid_pixels": total.valid_pixels,
            "excluded_fraction": total.excluded_fraction,
            **{f"flatness_{level}": fraction for level, fraction in total.flatness.items()},
            **format_alignment_cells(total),
        }

    @override
    def compute_change_score(self) -> float:
        return self.results.total.significant_fraction
