"""Presents the results of `threshold` and `detect`."""

from collections.abc import Iterator
from typing import override

from brightcli.reports.formatters.base import Formatter, format_alignment_cells, iter_alignment_rows
from brightcli.reports.masks import ADDITIVE_FIELDS, MaskResults
from brightcli.reports.regions import Region
from brightcli.reports.text import Summary, format_count, format_number, format_percent
from brightcli.reports.volumes import VolumeRow

MAX_LISTED_REGION_COUNT = 3


class MaskFormatter(Formatter[MaskResults]):
    """Gives the flagged volume, the estimated change and the largest regions."""

    @override
    def format_summary(self) -> Summary:
        total = self.results.total
        if total.flagged_pixels:
            volume = self._format_volume(total.flagged_volume)
            headline = f"{volume} flagged in {format_count(total.region_count, 'region')}"
        elif total.changed_volume and total.changed_volume_interval and total.changed_volume_interval[0] > 0:
            volume = self._format_volume(total.changed_volume)
            headline = f"An estimated {volume} changed, but in parts too faint or small to flag"
        else:
            headline = f"Nothing flagged in {format_count(total.valid_pixels, 'pixel')}"
        return Summary(headline, list(self._iter_summary_rows()))

    @override
    def format_table_row(self) -> dict[str, object]:
        total = self.results.total
        names = (
            "region_count",
            "flagged_volume",
            "volume_unit",
            "level",
            *ADDITIVE_FIELDS,
            "flagged_fraction",
            "detection_limit",
        )
        cells = {"passed": self.results.gate.passed, **{name: getattr(total, name) for name in names}}
        cells["changed_volume_low"], cells["changed_volume_high"] = total.changed_volume_interval or (
            None,
            None,
        )
        for row in total.volumes[:1]:
            cells |= {"excess_pixels": row.excess_pixels, "excess_volume": row.excess_volume}
        for row in self._get_requested_rows():
            cells |= {f"{name}_{row.level}": value for name, value in vars(row).items() if name != "level"}
        return cells | format_alignment_cells(total)

    @override
    def compute_change_score(self) -> float:
        return self.results.total.flagged_fraction

    @override
    def select_thumbnail_frame(self) -> int:
        regions = self.results.total.regions
        return regions[0].frame if regions else super().select_thumbnail_frame()

    def _iter_summary_rows(self) -> Iterator[tuple[str, str]]:
        total, passed = self.results.total, self.results.gate.passed
        if total.flagged_pixels:
            counts = f"{total.flagged_pixels:,} of {total.valid_pixels:,} pixels"
            yield "flagged", f"{counts} ({format_percent(total.flagged_fraction)}), at p <= {total.level:.3g}"
            yield "expected false positives", format_count(round(total.expected_false_pixels), "pixel")
            if total.brighter_volume is not None and total.darker_volume is not None:
                yield "brighter", self._format_volume(total.brighter_volume)
                yield "darker", self._format_volume(total.darker_volume)
        yield "estimated change", self._format_estimate()
        if not total.flagged_pixels and total.detection_limit is not None:
            yield "detection limit", f"a step of {format_number(total.detection_limit)} over 5 x 5 pixels"
        for row in self._get_requested_rows():
            yield f"p <= {row.level:g}", self._format_volume_row(row)
        for region in total.regions[:MAX_LISTED_REGION_COUNT]:
            position = self._format_position(region)
            yield f"region {region.label}", f"{self._format_volume(region.volume)} at {position}"
        yield from iter_alignment_rows(self.results.frames)
        if passed is not None:
            yield "gate", "passed" if passed else "failed"

    def _get_requested_rows(self) -> list[VolumeRow]:
        """Return the `volumes` rows of `--level`. A level that was selected automatically varies by item."""
        return self.results.total.volumes if self.results.settings.get("levels") else []

    def _format_estimate(self) -> str:
        """Return the estimated change, with the reason for any disagreement with the mask."""
        total = self.results.total
        if total.changed_volume is None or total.changed_volume_interval is None:
            return "not available for this map, which does not mean 0"
        low, high = total.changed_volume_interval
        interval = f"95%: {format_number(low)} to {self._format_volume(high)}"
        if low <= 0:
            conclusion = (
                "too uncertain to confirm the mask" if total.flagged_pixels else "consistent with none"
            )
            return f"{conclusion} ({interval})"
        estimate = f"{self._format_volume(total.changed_volume)} ({interval})"
        if total.flagged_volume < low:
            return f"{estimate}, including parts too faint or small to flag"
        if total.flagged_volume > high:
            return f"{estimate}, excluding the mask's false positives and margins"
        return estimate

    def _format_volume_row(self, row: VolumeRow) -> str:
        flagged = self._format_volume(row.flagged_volume)
        if self.results.total.changed_volume is None:  # the excess assumes a uniform null distribution
            return flagged
        if row.excess_volume <= 0:
            return f"{flagged}, no more than chance"
        return f"{flagged}, of which {self._format_volume(row.excess_volume)} exceeds chance"

    def _format_volume(self, volume: float) -> str:
        return f"{format_number(volume)} {self.results.total.volume_unit}"

    def _format_position(self, region: Region) -> str:
        coordinates = sorted(region.centroid.items())
        if len(self.results.frames) > 1:
            coordinates.append(("frame", region.frame))
        return ", ".join(f"{axis} {coordinate:.0f}" for axis, coordinate in coordinates)
