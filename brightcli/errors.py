"""Exceptions and warnings. A message is data until the command line or the Python API formats it."""

from collections.abc import Callable
from dataclasses import dataclass
from string.templatelib import Interpolation, Template, convert

type Message = str | Template


@dataclass(frozen=True)
class Parameter:
    """A reference to a parameter in a message, optionally with a value.

    `Parameter("min_size", 5)` is `--min-size 5` on the command line and `min_size=5` in Python.
    """

    name: str
    value: object = None


@dataclass(frozen=True)
class InterfaceText:
    """A part of a message whose wording differs between the interfaces, such as a remedy."""

    command_line: str
    python: str


type Term = Parameter | InterfaceText


def format_python_term(term: Term) -> str:
    """Return the spelling of `term` in the Python API."""
    if isinstance(term, InterfaceText):
        return term.python
    return f"`{term.name}`" if term.value is None else f"`{term.name}={term.value!r}`"


def format_command_line_term(term: Term) -> str:
    """Return the spelling of `term` on the command line."""
    if isinstance(term, InterfaceText):
        return term.command_line
    option = "--" + term.name.replace("_", "-")
    return option if term.value is None or term.value is True else f"{option} {term.value}"


def format_message(message: Message, format_term: Callable[[Term], str]) -> str:
    """Return `message` as text. `format_term` spells each interpolated `Parameter` or `InterfaceText`."""

    def format_part(part: str | Interpolation[object]) -> str:
        if isinstance(part, str):
            return part
        if isinstance(part.value, Parameter | InterfaceText):
            return format_term(part.value)
        if isinstance(part.value, Template):
            return format_message(part.value, format_term)
        return format(convert(part.value, part.conversion), part.format_spec)

    return message if isinstance(message, str) else "".join(map(format_part, message))


class Diagnostic(Exception):
    """Base of the errors and warnings. `str()` gives the wording for Python.

    Attributes:
        message: Text, or a template string that may interpolate `Parameter` and `InterfaceText`.
        subject: The name of the file or array that the message concerns, if there is one.
    """

    def __init__(self, message: Message, subject: str | None = None) -> None:
        super().__init__(message, subject)
        self.message = message
        self.subject = subject

    def format(self, format_term: Callable[[Term], str]) -> str:
        """Return "subject: message", with terms spelled by `format_term`."""
        text = format_message(self.message, format_term)
        return f"{self.subject}: {text}" if self.subject else text

    def __str__(self) -> str:
        return self.format(format_python_term)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class BrightcliError(Diagnostic, ValueError):
    """Invalid input. The message gives the file or parameter, the cause and the remedy."""


class ParameterError(BrightcliError):
    """A parameter has an invalid value, or contradicts another."""


class ShapeMismatchError(BrightcliError):
    """Images that must have equal shapes do not."""


class DegenerateImageError(BrightcliError):
    """An image has no valid pixel, or no contrast, so the operation is undefined."""


class BrightcliWarning(Diagnostic, UserWarning):
    """A result was computed, but it may not be what the user expects."""


class PoorFitWarning(BrightcliWarning):
    """A brightness fit explains little of the data, or did not converge."""


class InconclusiveWarning(BrightcliWarning):
    """An empty mask would be no evidence that nothing changed, so no gate passes."""


class ClippingWarning(BrightcliWarning):
    """Values were clipped to the range of the output type."""


def require(condition: bool, message: Message) -> None:
    """Raise `ParameterError` with `message` unless `condition` is true."""
    if not condition:
        raise ParameterError(message)
