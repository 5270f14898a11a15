import numpy as np
import pytest

from brightcli.blocks import ArraySource, require_same_shape
from brightcli.errors import ShapeMismatchError


@pytest.mark.parametrize(("shape", "expected_text"), [((1, 1, 5, 4), "5 x 4"), ((1, 2, 4, 5), "2 x 4 x 5")])
def test_shape_check_reports_the_first_spatial_mismatch(shape, expected_text):
    first = ArraySource(np.zeros((1, 1, 4, 5)), name="first.tif")
    color = ArraySource(np.zeros((3, 1, 4, 5)), name="color.tif")
    with pytest.raises(ShapeMismatchError, match=rf"is {expected_text}, .* first\.tif is 4 x 5") as raised:
        require_same_shape(first, None, color, ArraySource(np.zeros(shape), name="other.tif"))
    assert raised.value.subject == "other.tif"
