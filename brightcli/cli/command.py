"""The Typer command class of every subcommand: value conversion and help layout."""

import inspect
from pathlib import Path
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, override

import typer
from typer.core import TyperCommand

# Help sections.
ARGUMENTS = "Arguments"
GENERAL = "Options"
MEASUREMENT = "Measurement and gating"
METHOD = "Method"
FILES = "Reading and writing"
BATCH = "Batches"
SECTIONS = (ARGUMENTS, GENERAL, MEASUREMENT, METHOD, FILES, BATCH)

CONTEXT_SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "max_content_width": 110,
    # Typer's built-in flags default to None, and it imports Pydantic to validate anything but a bool.
    "default_map": {"help": False, "install_completion": False, "show_completion": False},
}


def declare_option(usage: str, description: str, section: str = GENERAL) -> Any:
    """Return the `Annotated` metadata of an option. `usage` is as in the help: "-o --output PATH"."""
    names = usage.split()
    metavar = None if names[-1].startswith("-") else names.pop()
    return typer.Option(*names, metavar=metavar, description=description, rich_help_panel=section)


def declare_argument(metavar: str, description: str) -> Any:
    """Return the `Annotated` metadata of a positional argument."""
    return typer.Argument(metavar=metavar, description=description, rich_help_panel=ARGUMENTS)


def create_command_app() -> typer.Typer:
    """Return an application for one subcommand, to be registered with `cls=Command`."""
    return typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=CONTEXT_SETTINGS)


class Command(TyperCommand):
    """A subcommand whose function returns the exit status, and whose epilog is a block of examples.

    A parameter is a `bool` flag, a `str`, `Path`, `int`, `float` or `Literal`, or a `list` of these for a
    repeatable one. It may be optional. Typer's `callback`, `parser` and range settings do not apply.
    """

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The inherited method imports Pydantic for every parameter but a flag, even for one that has a
        # `parser` or is absent. That adds 70 modules, and about a quarter to a small run.
        raw_values, extra_arguments, _ = self.make_parser(ctx).parse_args(args)
        value_types = get_type_hints(self.callback)
        parameters: list[Any] = self.get_params(ctx)
        for parameter in sorted(parameters, key=lambda item: (not item.is_eager, item.required)):
            if getattr(parameter, "is_flag", False):
                parameter.handle_parse_result(ctx, raw_values, extra_arguments)
                continue
            raw_value, source = parameter.consume_value(ctx, raw_values)
            ctx.set_parameter_source(parameter.name, source)
            if ctx.resilient_parsing:  # shell completion
                ctx.params[parameter.name] = raw_value
                continue
            if raw_value is None and parameter.required:
                ctx.fail(f"Missing option {' / '.join(parameter.opts)}.")
            try:
                ctx.params[parameter.name] = _convert_value(raw_value, value_types[parameter.name])
            except ValueError as error:
                raise typer.BadParameter(str(error), ctx, parameter) from None
        if extra_arguments and not ctx.resilient_parsing:
            ctx.fail(f"Unexpected argument {extra_arguments[0]!r}.")
        return extra_arguments

    @override
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [parameter for parameter in self.params if parameter.param_type_name == "argument"]
        required_options = ["-o PATH" for parameter in self.params if parameter.required]
        return [*(str(argument.metavar) for argument in arguments), *required_options, "[OPTIONS]"]

    @override
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: dict[str, list[tuple[str, str]]] = {section: [] for section in SECTIONS}
        parameter: Any
        for parameter in sorted(self.get_params(ctx), key=lambda item: item.name != "output"):
            names = ", ".join(sorted((name for name in parameter.opts if name.startswith("-")), key=len))
            usage = f"{names} {parameter.metavar or ''}".strip()
            rows[parameter.rich_help_panel or GENERAL].append((usage, parameter.help))
        for section in filter(rows.get, SECTIONS):
            with formatter.section(section):
                formatter.write_dl(rows[section], col_max=24)

    @override
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        write_examples(formatter, self.epilog or "")


def write_examples(formatter: Any, examples: str) -> None:
    """Write the help section "Examples" without wrapping its lines, so that they can be copied."""
    with formatter.section("Examples"):
        for line in inspect.cleandoc(examples).splitlines():
            formatter.write(f"  {line}\n")


def _convert_value(value: Any, value_type: Any) -> Any:
    """Return `value` as `value_type`, or raise `ValueError` with the reason for the user."""
    origin, type_arguments = get_origin(value_type), get_args(value_type)
    if value is None:
        return None
    if origin is Union:
        return _convert_value(value, next(member for member in type_arguments if member is not NoneType))
    if origin is list:
        return [_convert_value(item, type_arguments[0]) for item in value]
    if value == "":  # an unset shell variable; as a path it would mean the current directory
        raise ValueError("the value is empty")
    if origin is Literal:
        if value not in type_arguments:
            raise ValueError(f"{value!r} is not one of {', '.join(type_arguments)}")
        return value
    assert value_type in (str, Path, int, float)
    try:
        return value_type(value)
    except ValueError:
        raise ValueError(f"{value!r} is not {'an integer' if value_type is int else 'a number'}") from None
