"""The conventions by which output paths are derived from options and item names."""

from pathlib import Path

NAME_PLACEHOLDER = "{name}"
JOINT_REPORT_NAME = "joint.json"


def expand_template(template: Path | str, name: str) -> Path:
    """Return `template` with each `NAME_PLACEHOLDER` replaced by `name`."""
    return Path(str(template).replace(NAME_PLACEHOLDER, name))


def get_report_path(output_path: Path) -> Path:
    """Return the default path of the report of `output_path`."""
    return Path(f"{output_path}.json")
