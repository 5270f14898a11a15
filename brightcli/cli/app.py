"""The `brightcli` program: its subcommands, and the conversion of errors to exit statuses."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any, override

import typer
from typer.core import TyperGroup

from brightcli import __version__
from brightcli.batch.failures import describe_error
from brightcli.batch.signals import StopSignalInterrupt
from brightcli.cli import console
from brightcli.cli.command import CONTEXT_SETTINGS, write_examples

COMMANDS = ("detect", "normalize", "subtract", "fuse", "threshold")
EXAMPLES = """
    # What changed, where and how much
    brightcli detect sample_data/cells_before.tif sample_data/cells_after.tif -o mask.tif --figure change.png
    # The options of a command
    brightcli detect --help
"""


def load_command(name: str) -> Any:
    """Import the module of the subcommand `name`, one of `COMMANDS`, and return its `Command`."""
    return typer.main.get_command(import_module(f"brightcli.cli.{name}").app)


class _InterruptedError(Exception):
    """Carries the status of a `StopSignalInterrupt` through Typer, which reports every one as SIGINT."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class _LazyGroup(TyperGroup):
    """A command group that imports a subcommand only when it is requested."""

    @override
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    @override
    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in COMMANDS:
            return load_command(cmd_name)
        if not ctx.resilient_parsing:
            ctx.fail(f"No such command {cmd_name!r}; choose from {', '.join(COMMANDS)}.")
        return None

    @override
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except StopSignalInterrupt as interrupt:
            raise _InterruptedError(interrupt.status) from None

    @override
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        write_examples(formatter, EXAMPLES)


app = typer.Typer(cls=_LazyGroup, rich_markup_mode=None, context_settings=CONTEXT_SETTINGS)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        console.print_line(f"brightcli {__version__}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _require_subcommand(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, description="Show the version."),
    ] = False,
) -> None:
    """Compare images: match their brightness, map change as calibrated p-values, measure it."""
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(console.EXIT_ERROR)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command line, without the program name, and return its exit status.

    By default the arguments are those in `sys.argv`, in which Typer expands wildcards on Windows.
    """
    try:
        with warnings.catch_warnings():
            if not sys.warnoptions:  # warnings from libraries are addressed to programmers
                warnings.simplefilter("ignore")
            program = typer.main.get_command(app)
            return int(program.main(arguments, "brightcli", standalone_mode=False) or 0)
    except SystemExit as exit_request:  # shell completion
        return int(exit_request.code or 0)
    except (StopSignalInterrupt, _InterruptedError) as interrupt:
        exit_status = interrupt.status
    except typer.TyperException as error:
        command_path = getattr(getattr(error, "ctx", None), "command_path", "brightcli")
        console.print_error(f"{error.format_message().rstrip('.')} (see {command_path} --help)")
        exit_status = console.EXIT_ERROR
    except Exception as error:
        console.print_error(describe_error(error))
        exit_status = console.EXIT_ERROR
    from brightcli.cli.revocation import revoke_requested_passes

    revoke_requested_passes(sys.argv[1:] if arguments is None else arguments)
    return exit_status
