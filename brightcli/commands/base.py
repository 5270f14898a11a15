"""The interface between a command and the batch layer that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from brightcli.commands.context import JobContext
from brightcli.commands.roles import InputKey
from brightcli.formats import OutputKind, select_output_suffix, split_name
from brightcli.reports.report import Results


class Task(ABC):
    """The operation that a command applies to each item.

    Subclasses are frozen dataclasses of settings. They are pickled for workers, and their `repr` is part
    of the fingerprint that `--update` compares.

    Attributes:
        command: The command's name.
        output_kind: The content of the main output.
        results_type: The type that `run` returns, into which `--update` loads a stored report.
        column_aliases: Alternative headings in a `--pairs` manifest, and the input that each names.
    """

    command: ClassVar[str]
    output_kind: ClassVar[OutputKind]
    results_type: ClassVar[type[Results]]
    column_aliases: ClassVar[Mapping[str, InputKey]] = {}

    @property
    @abstractmethod
    def required_inputs(self) -> tuple[InputKey, ...]:
        """The inputs that every item has. By default an item is named after the last."""

    @abstractmethod
    def run(self, context: JobContext) -> Results:
        """Write the outputs of one item, other than its report and stamp, and return its results."""

    def select_suffix(self, input_path: Path) -> str:
        """Return the default suffix of a batch output that is named after `input_path`."""
        return select_output_suffix(split_name(input_path)[1], self.output_kind)
