import io

import numpy as np
import pytest

from brightcli.blocks import ArraySource
from brightcli.engine.labeling import find_regions
from brightcli.reports.regions import write_regions
from brightcli.spatial.calibration import PixelCalibration


@pytest.mark.parametrize(("measurement_chunk_size", "formatting_chunk_size"), [(1, 1), (2, 5), (5, 2)])
def test_csv_has_one_header_and_every_region_for_any_chunk_size(
    measurement_chunk_size, formatting_chunk_size
):
    p_values = np.array([0.01, 1, 0.02, 0.03, 1, 0.04], np.float32).reshape(1, 1, 1, -1)
    regions = find_regions(ArraySource(p_values), 0.05)
    file = io.StringIO()
    for frame in range(2):
        write_regions(
            file,
            regions,
            PixelCalibration(),
            frame,
            measurement_chunk_size=measurement_chunk_size,
            formatting_chunk_size=formatting_chunk_size,
        )
    rows = ["1,{},2,2,0,2.5,0,2,1,4,0.02,px", "2,{},1,1,0,0,0,0,1,1,0.01,px", "3,{},1,1,0,5,0,5,1,6,0.04,px"]
    assert file.getvalue().splitlines() == [
        "label,frame,pixels,volume,centroid_y,centroid_x,start_y,start_x,stop_y,stop_x,min_p,volume_unit",
        *(row.format(frame) for frame in range(2) for row in rows),
    ]
