"""Converts reports between dataclasses and strict JSON."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from brightcli.reports.report import INLINE, OMIT_IF_NONE, FailureReport, Report, Results

# No report is this large, so a larger file is rejected without being read.
MAX_REPORT_BYTES = 256 << 20


def convert_to_json_types(value: Any) -> Any:
    """Return `value` in the types of JSON. Dataclasses become objects; NaN and infinity become None."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return float(value) + 0.0 if math.isfinite(value) else None  # the sum turns -0.0 into 0.0
    if isinstance(value, Mapping):
        return {str(key): convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json_types(item) for item in value]
    if is_dataclass(value):
        return _convert_record(value)
    if hasattr(value, "tolist"):
        return convert_to_json_types(value.tolist())
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _convert_record(record: Any) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for field in fields(record):
        value = getattr(record, field.name)
        if field.metadata == INLINE:
            document |= _convert_record(value)
        elif value is not None or field.metadata != OMIT_IF_NONE:
            document[field.name] = convert_to_json_types(value)
    return document


def serialize_report(report: Report[Any] | FailureReport) -> dict[str, Any]:
    """Return the JSON object of `report`."""
    document = _convert_record(report)
    if isinstance(report, Report):
        document["settings"] |= convert_to_json_types(report.settings)
    return document


def format_json(value: object) -> str:
    """Return `value`, which has only the types of JSON, as one line."""
    return json.dumps(value, allow_nan=False)


def write_report(path: Path, report: Report[Any]) -> None:
    """Write `report` as JSON."""
    write_document(path, serialize_report(report))


def write_document(path: Path, document: Mapping[str, object]) -> None:
    """Write a JSON object with one line for each key and for each record of a list, which suits `diff`."""

    def format_value(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n    " + ",\n    ".join(map(format_json, value)) + "\n  ]"
        return format_json(value)

    lines = (f"  {format_json(key)}: {format_value(value)}" for key, value in document.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def read_report[R: Results](path: Path, results_type: type[R]) -> Report[R] | None:
    """Return the report in `path`, or None unless it is readable and has the keys of `results_type`."""
    try:
        document = read_json(path)
        return parse_record(Report, document, results=parse_record(results_type, document))
    except OSError, ValueError:
        return None


def read_json(path: Path) -> object:
    """Return the content of a JSON file.

    Raises:
        OSError: The file cannot be read.
        ValueError: It is not JSON, or is larger than `MAX_REPORT_BYTES`.
    """
    if path.stat().st_size > MAX_REPORT_BYTES:
        raise ValueError(f"the file is larger than {MAX_REPORT_BYTES} bytes")
    try:
        return json.loads(path.read_bytes())
    except RecursionError as error:
        raise ValueError("the JSON is nested too deeply") from error


def parse_record[T](record_type: type[T], document: object, **parsed_fields: object) -> T:
    """Return the dataclass that `convert_to_json_types` converts to `document`.

    Unknown keys are ignored, and null in a `float` field becomes NaN.

    Args:
        record_type: A dataclass whose fields are dataclasses, lists, tuples, dicts, scalars or optionals.
        document: A JSON object.
        parsed_fields: Values for fields that are not to be read from `document`.

    Raises:
        ValueError: A key without a default is missing, or a value has the wrong type.
    """
    assert is_dataclass(record_type)
    if not isinstance(document, dict):
        raise ValueError(f"expected an object for {record_type.__name__}")
    values = dict(parsed_fields)
    for field in fields(record_type):
        if field.name in values:
            continue
        if field.metadata == INLINE:
            values[field.name] = _parse_value(field.type, document)
        elif field.name in document:
            values[field.name] = _parse_value(field.type, document[field.name])
    try:
        return record_type(**values)
    except TypeError as error:
        raise ValueError(str(error)) from error


def _parse_value(annotation: Any, value: object) -> object:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation in (object, type(value)) or (annotation is float and type(value) is int):
        return value
    if annotation is float and value is None:
        return math.nan
    if origin is UnionType:
        (value_type,) = set(arguments) - {NoneType}
        return None if value is None else _parse_value(value_type, value)
    if isinstance(annotation, type) and is_dataclass(annotation):
        return parse_record(annotation, value)
    if origin is dict and isinstance(value, dict):
        return {key: _parse_value(arguments[1], item) for key, item in value.items()}
    if origin in (list, tuple) and isinstance(value, list):
        item_types = arguments[:1] * len(value) if origin is list or ... in arguments else arguments
        return origin(map(_parse_value, item_types, value, strict=True))
    raise ValueError(f"expected {annotation}, got {type(value).__name__}")
