"""The fields that the reports of all commands have. Field names are the JSON keys."""

from dataclasses import dataclass, field

SCHEMA_VERSION = 1

# Field metadata for `serialization`. The keys of an inline record are merged into its parent's.
INLINE = {"inline": True}
OMIT_IF_NONE = {"omit_if_none": True}


@dataclass(frozen=True)
class GateResult:
    """The result of the `--fail-*` options.

    Attributes:
        passed: Whether every limit was met; None if no limit was set.
        verdict: The limits that were exceeded, if any.
    """

    passed: bool | None = None
    verdict: str | None = None


@dataclass(frozen=True, kw_only=True)
class Results:
    """Base of the part of a report that a command computes.

    Attributes:
        settings: The command's options with their defaults resolved, as a dataclass or by name.
    """

    settings: object

    def get_gate(self) -> GateResult:
        """Return the result of the gate. It sets the exit status and the stamp; by default it is empty."""
        return GateResult()


@dataclass(frozen=True, kw_only=True)
class Report[R: Results]:
    """The report of a job that completed. docs/reports.md describes each key.

    Attributes:
        settings: The options for reading and writing files. In JSON they follow `results.settings`.
        checksums: In a batch, the size and CRC-32 of each output, by role.
    """

    schema: int = SCHEMA_VERSION
    command: str
    version: str
    name: str
    inputs: dict[str, str]
    output: str | None
    outputs: dict[str, str]
    settings: dict[str, object]
    fingerprint: str
    checksums: dict[str, str] | None = field(default=None, metadata=OMIT_IF_NONE)
    warnings: list[str]
    results: R = field(metadata=INLINE)


@dataclass(frozen=True, kw_only=True)
class FailureReport:
    """The report of a job that raised an error. It is printed, but never written to a file."""

    schema: int = SCHEMA_VERSION
    command: str
    name: str
    inputs: dict[str, str]
    output: None = None
    warnings: list[str] = field(default_factory=list)
    error: str
