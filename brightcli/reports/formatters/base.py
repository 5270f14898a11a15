"""The interface of a formatter."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from brightcli.reports.alignment import combine_alignments
from brightcli.reports.report import Results
from brightcli.reports.text import Summary, format_percent

if TYPE_CHECKING:
    from brightcli.reports.maps import MapStatistics
    from brightcli.reports.masks import FrameMeasurement


class Formatter[R: Results](ABC):
    """Presents the results of one job, whether they were computed or loaded by `--update`."""

    def __init__(self, results: R) -> None:
        self.results = results

    @abstractmethod
    def format_summary(self) -> Summary:
        """Return the text for the terminal and the batch page."""

    @abstractmethod
    def format_table_row(self) -> dict[str, object]:
        """Return the cells of the `--summary` CSV, by column."""

    @abstractmethod
    def compute_change_score(self) -> float:
        """Return the amount of change. The batch page lists the highest score first."""

    def select_member(self, name: str) -> R:
        """Return the results that concern the member `name` of a joint job: by default, all."""
        return self.results

    def select_thumbnail_frame(self) -> int:
        """Return the index of the frame that thumbnails show: by default, the last."""
        return -1


def iter_alignment_rows(frames: Sequence[MapStatistics | FrameMeasurement]) -> Iterator[tuple[str, str]]:
    """Yield the summary rows that say how AFTER was resampled, and how much of BEFORE it covers."""
    transforms = [frame.transform for frame in frames if frame.transform]
    if any(transform.regridded for transform in transforms):
        yield "AFTER resampled", "onto the grid of BEFORE"
    if kinds := [transform.kind for transform in transforms if transform.kind != "grid"]:
        if len(frames) > 1:
            yield "AFTER registered", f"in {len(kinds)} of {len(frames)} frames"
        else:
            shift = ", ".join(f"{axis} {offset:+z.2f}" for axis, offset in (frames[0].shift or {}).items())
            if kinds == ["shift"]:
                yield "AFTER shifted by", f"{shift} px"
            else:
                yield "AFTER registered", f"{kinds[0]}; its center moved by {shift} px"
    fraction = combine_alignments(frame.compared_fraction for frame in frames)["compared_fraction"]
    if fraction is not None and fraction < 1:
        yield "not compared", f"{'up to ' * (len(frames) > 1)}{format_percent(1 - fraction)} of BEFORE"


def format_alignment_cells(total: MapStatistics | FrameMeasurement) -> dict[str, object]:
    """Return the `--summary` cells on alignment; none if no pair was compared."""
    if total.compared_fraction is None:
        return {}
    return {
        "transform": total.transform and total.transform.kind,
        "compared_fraction": total.compared_fraction,
    }
