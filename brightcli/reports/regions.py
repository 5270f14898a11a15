"""Region tables in physical units: the largest regions as records, and all regions as CSV."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from brightcli.blocks import Array
from brightcli.engine.labeling import Regions
from brightcli.spatial.calibration import PixelCalibration


@dataclass(frozen=True, kw_only=True)
class Region:
    """One connected region of flagged pixels. Pixel coordinates are keyed by axis; 2-D images have no "z".

    Attributes:
        label: Its value in the label image; 1 is the largest region of the frame.
        frame: The index of its time point.
        pixels: Its pixel count.
        volume: Its area or volume, in the report's `volume_unit`.
        centroid: The mean of its pixel coordinates.
        bbox: The (start, stop) pixel indices of its bounding box; stop is exclusive.
        world: The centroid in world coordinates; None if the image has no georeference.
        min_p: Its minimum p-value.
        mean_change: Its mean signed change; None if the input was only a map.
        total_change: The sum of that change over its pixels.
    """

    label: int
    frame: int
    pixels: int
    volume: float
    centroid: dict[str, float]
    bbox: dict[str, tuple[int, int]]
    world: dict[str, float] | None
    min_p: float
    mean_change: float | None
    total_change: float | None = None


def list_largest_regions(
    regions: Regions, calibration: PixelCalibration, frame: int, count: int
) -> list[Region]:
    """Return the records of the `count` largest `regions` of the time point `frame`, largest first."""
    columns = compute_region_columns(regions, slice(0, count), calibration, frame)
    rows = (dict(zip(columns, row, strict=True)) for row in _iter_rows(columns.values()))
    axes = [axis for axis in "zyx" if f"centroid_{axis}" in columns]
    georeference = calibration.georeference
    return [
        Region(
            label=row["label"],
            frame=frame,
            pixels=row["pixels"],
            volume=row["volume"],
            centroid={axis: row[f"centroid_{axis}"] for axis in axes},
            bbox={axis: (row[f"start_{axis}"], row[f"stop_{axis}"]) for axis in axes},
            world={axis: row[f"world_{axis}"] for axis in georeference.axis_names} if georeference else None,
            min_p=row["min_p"],
            mean_change=row.get("mean_change"),
            total_change=row.get("total_change"),
        )
        for row in rows
    ]


def write_regions(
    file: IO[str],
    regions: Regions,
    calibration: PixelCalibration,
    frame: int,
    *,
    measurement_chunk_size: int = 250_000,
    formatting_chunk_size: int = 10_000,
) -> None:
    """Append one CSV row per region to `file`, preceded by the header if `frame` is 0.

    The columns are those of `compute_region_columns`, then `volume_unit`. The chunk sizes, in regions, bound
    the memory and do not affect the output.
    """
    for start_index in range(0, max(regions.count, 1), measurement_chunk_size):
        indices = slice(start_index, start_index + measurement_chunk_size)
        columns = compute_region_columns(regions, indices, calibration, frame)
        if frame == start_index == 0:
            file.write(",".join([*columns, "volume_unit"]) + "\n")
        formats = {name: "%d" if column.dtype.kind in "iu" else "%.12g" for name, column in columns.items()}
        formats["min_p"] = "%.7g"  # The precision of float32.
        row_format = ",".join([*formats.values(), calibration.volume_unit]) + "\n"
        for start_row in range(0, len(columns["label"]), formatting_chunk_size):
            chunk = [column[start_row : start_row + formatting_chunk_size] for column in columns.values()]
            file.write("".join(map(row_format.__mod__, _iter_rows(chunk))))


def compute_region_columns(
    regions: Regions, indices: slice, calibration: PixelCalibration, frame: int
) -> dict[str, Array]:
    """Return the 1-D table columns, by name, of the regions at `indices`, whose start must not be None.

    The columns are the fields of `Region`, with one column per axis: `centroid_x`, `start_x`, `stop_x` and
    `world_x`, for example. Fields that would be None have no column.
    """
    properties = regions.measure(indices)
    count = len(properties.pixel_count)
    axes = {"y": 1, "x": 2} if regions.mask.spatial_shape[0] == 1 else {"z": 0, "y": 1, "x": 2}
    columns: dict[str, Array] = {
        "label": np.arange(count) + indices.start + 1,
        "frame": np.full(count, frame),
        "pixels": properties.pixel_count,
        "volume": compute_region_volumes(regions, indices, calibration),
    }
    pixel_coordinates = {"centroid": properties.centroid, "start": properties.start, "stop": properties.stop}
    for name, coordinates in pixel_coordinates.items():
        columns |= {f"{name}_{axis}": coordinates[:, index] for axis, index in axes.items()}
    if georeference := calibration.georeference:
        world_axes = georeference.axis_names
        world = georeference.pixel_to_world(properties.centroid) if count else np.empty((0, len(world_axes)))
        columns |= {f"world_{axis}": world[:, index] for index, axis in enumerate(world_axes)}
    columns["min_p"] = properties.min_p
    if properties.mean_change is not None:
        columns["mean_change"] = properties.mean_change
        columns["total_change"] = properties.mean_change * properties.pixel_count
    return columns


def compute_region_volumes(regions: Regions, indices: slice, calibration: PixelCalibration) -> Array:
    """Return the area or volume of each region at `indices`, in the calibration's `volume_unit`."""
    if calibration.compute_pixel_areas:
        return regions.sum_weights(indices, calibration.compute_pixel_areas)
    return np.asarray(regions.pixel_counts[indices] * float(calibration.pixel_volume))


class RegionVolumes(NamedTuple):
    """The mean area or volume of a flagged pixel, and the totals by the sign of the change, if known."""

    pixel_volume: float
    brighter_volume: float | None
    darker_volume: float | None


def measure_region_volumes(regions: Regions, calibration: PixelCalibration) -> RegionVolumes:
    """Return the totals of `regions`, in the calibration's `volume_unit`."""
    if not (calibration.compute_pixel_areas and regions.count):
        counts = regions.brighter_pixels, regions.darker_pixels
        brighter, darker = (None if count is None else count * calibration.pixel_volume for count in counts)
        return RegionVolumes(calibration.pixel_volume, brighter, darker)
    volumes, changes = compute_region_volumes(regions, slice(None), calibration), regions.change_sums
    pixel_volume = float(volumes.sum()) / regions.flagged_pixels
    if changes is None:
        return RegionVolumes(pixel_volume, None, None)
    return RegionVolumes(pixel_volume, float(volumes[changes > 0].sum()), float(volumes[changes < 0].sum()))


def _iter_rows(columns: Iterable[Array]) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.tolist() for column in columns), strict=True)
