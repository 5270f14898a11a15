"""Serialization of report records, and text formatting."""

import json
import math
import re
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brightcli.reports.report import INLINE, OMIT_IF_NONE
from brightcli.reports.serialization import convert_to_json_types, format_json, parse_record
from brightcli.reports.text import escape_control_characters, format_number


@dataclass(frozen=True)
class Interval:
    bounds: tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Record:
    count: int
    interval: Interval = field(metadata=INLINE)
    children: list[Interval]
    sizes: dict[str, tuple[int, ...]] | None
    name: str | None = field(default=None, metadata=OMIT_IF_NONE)


DOCUMENT = {"count": 1, "bounds": [0.5, 2], "children": [{"bounds": [3, 4]}], "sizes": None}
INTERVALS = st.builds(Interval, st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2))
RECORDS = st.builds(
    Record,
    count=st.integers(),
    interval=INTERVALS,
    children=st.lists(INTERVALS, max_size=2),
    sizes=st.none() | st.dictionaries(st.text(), st.lists(st.integers(), max_size=3).map(tuple), max_size=2),
    name=st.none() | st.text(),
)


def test_numpy_and_nonfinite_values_become_strict_json():
    values = {"a": np.float32("nan"), "b": (np.int64(2), -math.inf, -0.0), "c": np.array([0.5])}
    assert format_json(convert_to_json_types(values)) == '{"a": null, "b": [2, null, 0.0], "c": [0.5]}'


def test_inline_fields_are_merged_and_optional_fields_omitted():
    record = Record(count=1, interval=Interval((0.5, 2)), children=[Interval((3, 4))], sizes=None)
    assert convert_to_json_types(record) == DOCUMENT


@settings(max_examples=30, derandomize=True, database=None, deadline=None)
@given(RECORDS)
def test_records_round_trip_through_json(record):
    text = format_json(convert_to_json_types(record))
    assert parse_record(Record, json.loads(text)) == record


def test_null_float_is_parsed_as_nan():
    assert math.isnan(parse_record(Interval, {"bounds": [None, 1]}).bounds[0])


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([], "expected an object"),
        ({"bounds": [1, 2]}, "count"),
        (DOCUMENT | {"count": True}, "got bool"),
        (DOCUMENT | {"count": None}, "got NoneType"),
        (DOCUMENT | {"bounds": [1, 2, 3]}, "longer"),
        (DOCUMENT | {"sizes": {"x": ["1"]}}, "got str"),
    ],
)
def test_malformed_document_raises_value_error(document, cause):
    with pytest.raises(ValueError, match=cause):
        parse_record(Record, document)


@pytest.mark.parametrize(
    ("value", "expected"), [(0.012345, "0.01235"), (999.96, "1000"), (1234567.8, "1,234,568")]
)
def test_number_has_four_significant_digits_or_its_integer_part(value, expected):
    assert format_number(value) == expected


@settings(derandomize=True, database=None)
@given(st.text(st.characters(exclude_categories=())))
def test_escaped_text_is_printable_apart_from_spaces_and_joiners(text):
    visible_text = re.sub(
        r"[\xa0\u1680\u2000-\u200a\u200c\u200d\u202f\u205f\u3000]", "", escape_control_characters(text)
    )
    assert visible_text.isprintable()
