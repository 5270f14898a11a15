"""Converts a request to jobs, and validates every output path before any job runs."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from brightcli.batch.discovery import find_items, get_natural_sort_key, list_image_files, reject_nested_images
from brightcli.batch.job import Job
from brightcli.batch.output_names import JOINT_REPORT_NAME, NAME_PLACEHOLDER, expand_template, get_report_path
from brightcli.batch.transaction import create_write_error
from brightcli.commands.base import Task
from brightcli.commands.context import FileSettings, Item
from brightcli.commands.input_names import (
    get_format_example,
    is_directory_input,
    list_input_files,
    parse_input_name,
)
from brightcli.commands.paths import check_collisions
from brightcli.commands.roles import Input, InputKey, MemberFile, Output, OutputKey
from brightcli.errors import BrightcliError, require
from brightcli.formats import WRITABLE_FORMATS, is_image_name, split_name

_FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
_SUMMARY_SUFFIXES = (".csv", ".html", ".htm")
_NON_IMAGE_OUTPUTS = (Output.REPORT, Output.REGIONS, Output.STAMP)


class Request(NamedTuple):
    """What a command line specifies.

    Attributes:
        inputs: Every input that the task accepts, with the files or directories given for it.
        output: The argument of `-o`, as text because a trailing slash denotes a directory. With None,
            there is no main output, and no report beside it.
        auxiliary_outputs: The other requested outputs. Their paths may contain `NAME_PLACEHOLDER`.
        output_format: The argument of `--format`.
        is_gated: Whether a `--fail-*` option or `--stamp` is given.
    """

    task: Task
    inputs: Mapping[InputKey, Sequence[Path]]
    output: str | None
    auxiliary_outputs: Mapping[Output, Path]
    file_settings: FileSettings
    write_report: bool = True
    manifest_path: Path | None = None
    output_format: str | None = None
    update: bool = False
    overwrite: bool = False
    is_gated: bool = False
    summary_paths: Sequence[Path] = ()

    @property
    def needs_thumbnails(self) -> bool:
        """Whether a summary is an HTML page."""
        return any(path.suffix.lower() != ".csv" for path in self.summary_paths)


class Plan(NamedTuple):
    """The jobs of a request.

    Attributes:
        iter_jobs: Creates the jobs lazily, so that a long batch takes little memory.
        is_batch: Whether results are reported as a list of items, even if there is only one.
        stamp_path: The stamp of the entire batch, as opposed to one for each item.
        manifest_cells: For each item, the cells to copy from the manifest to the summaries.
    """

    iter_jobs: Callable[[], Iterator[Job]]
    job_count: int
    is_batch: bool
    stamp_path: Path | None = None
    manifest_cells: Mapping[str, Mapping[str, str]] = {}


def plan_item_jobs(request: Request) -> Plan:
    """Return one job for each item, and create the output directories.

    Raises:
        BrightcliError: Options conflict, inputs cannot be paired, or an output would replace an input.
    """
    items = find_items(request.task, request.inputs, request.manifest_path)
    output = request.output
    is_template = NAME_PLACEHOLDER in (output or "")
    is_directory = output is not None and (
        _is_directory_name(output) or (bool(items.columns) and not is_template)
    )
    is_batch = bool(items.columns) or is_directory or is_template
    has_several_items = len(items.names) > 1
    _validate_outputs(request, is_directory)
    suffix = _resolve_output_format(request, is_directory)
    path_templates = dict(request.auxiliary_outputs)
    stamp_path = None
    if has_several_items and NAME_PLACEHOLDER not in str(path_templates.get(Output.STAMP)):
        stamp_path = path_templates.pop(Output.STAMP, None)
    if has_several_items:
        for role, template in path_templates.items():
            _require_name_placeholder(role, template)
    input_keys = [*request.inputs]
    input_keys += sorted(items.columns.keys() - input_keys, key=lambda key: get_natural_sort_key(str(key)))

    def create_job(name: str) -> Job:
        input_paths = items.get_input_paths(name)
        outputs: dict[OutputKey, Path] = {}
        if output is not None:
            main_path = expand_template(output, name)
            if is_directory:  # an unpaired item may lack the naming input
                naming_path = input_paths.get(items.naming_input) or list(input_paths.values())[-1]
                main_path /= name + (suffix or _select_suffix(request.task, naming_path))
            outputs[Output.MAIN] = main_path
            if request.write_report:
                outputs[Output.REPORT] = get_report_path(main_path)
        for role, template in path_templates.items():
            outputs[role] = expand_template(template, name)
        item = Item(
            name=name,
            inputs={key: input_paths[key] for key in input_keys if key in input_paths},
            outputs=outputs,
            file_settings=request.file_settings,
            shared_inputs=frozenset(items.shared_paths if has_several_items else ()),
        )
        return _create_job(request, item, is_batch)._replace(error=items.errors.get(name))

    plan = Plan(
        lambda: map(create_job, items.names), len(items.names), is_batch, stamp_path, items.manifest_cells
    )
    _prepare_outputs(request, plan)
    return plan


def plan_joint_job(request: Request) -> Plan:
    """Return one job that has every `Input.IMAGE` file as a member, and create its output directories.

    Raises:
        BrightcliError: Options conflict, a member lacks a file, or an output would replace an input.
    """
    assert request.output is not None
    require(
        NAME_PLACEHOLDER not in request.output,
        f"--joint needs a directory without {NAME_PLACEHOLDER} after -o",
    )
    _validate_outputs(request, is_directory=True)
    suffix = _resolve_output_format(request, is_directory=True)
    require(
        request.manifest_path is None,
        "--pairs lists separate items; specify the images or their directory instead",
    )
    directory = Path(request.output)
    inputs: dict[InputKey, Path] = {}
    outputs: dict[OutputKey, Path] = {}
    image_paths = list_image_files(request.inputs[Input.IMAGE])
    for name, image_path in image_paths.items():
        inputs[MemberFile(Input.IMAGE, name)] = path = Path(image_path)
        outputs[MemberFile(Output.MAIN, name)] = directory / (
            name + (suffix or _select_suffix(request.task, path))
        )
    for key, paths in request.inputs.items():
        if key is Input.IMAGE or not paths:
            continue
        if not is_directory_input(paths[0]):
            inputs[key] = paths[0]
            continue
        assert not isinstance(key, MemberFile)
        member_paths = list_image_files(paths)
        for name in image_paths:
            require(name in member_paths, f"{paths[0]}: contains no {key} named {name}")
            inputs[MemberFile(key, name)] = Path(member_paths[name])
    if request.write_report:
        outputs[Output.REPORT] = directory / JOINT_REPORT_NAME
    for role, template in request.auxiliary_outputs.items():
        if role is Output.DIFFERENCE:
            _require_name_placeholder(role, template)
            outputs |= {MemberFile(role, name): expand_template(template, name) for name in image_paths}
        else:
            require(
                NAME_PLACEHOLDER not in str(template),
                f"--{role} is one file for all images, so omit {NAME_PLACEHOLDER}",
            )
            outputs[role] = template
    item = Item(
        name=directory.absolute().name,
        inputs=inputs,
        outputs=outputs,
        file_settings=request.file_settings,
    )
    member_names = list(image_paths) if request.summary_paths else []
    job = _create_job(request, item, is_batch=True)._replace(member_names=member_names)
    plan = Plan(lambda: iter([job]), job_count=1, is_batch=False)
    _prepare_outputs(request, plan)
    return plan


def _create_job(request: Request, item: Item, is_batch: bool) -> Job:
    return Job(
        request.task,
        item,
        is_batch=is_batch,
        overwrite=request.overwrite,
        update=request.update,
        render_thumbnails=request.needs_thumbnails,
    )


def _is_directory_name(output: str) -> bool:
    """Return whether the argument of `-o` denotes a directory, however many items there are."""
    return output.endswith(("/", os.sep)) or not Path(output).suffix or Path(output).is_dir()


def _select_suffix(task: Task, input_name: Path) -> str:
    return task.select_suffix(get_format_example(input_name))


def _require_name_placeholder(role: Output, template: Path) -> None:
    example = template.parent / f"{NAME_PLACEHOLDER}-{template.name}"
    require(
        NAME_PLACEHOLDER in str(template), f"--{role} needs {NAME_PLACEHOLDER} in a batch, as in {example}"
    )


def _validate_outputs(request: Request, is_directory: bool) -> None:
    """Raise if output options conflict, or a path does not suit its content."""
    require(
        request.write_report or Output.REPORT not in request.auxiliary_outputs,
        "choose one of --report and --no-report",
    )
    require(request.write_report or not request.update, "--update reads the reports, so omit --no-report")
    for role, path in request.auxiliary_outputs.items():
        if role is Output.FIGURE:
            require(
                path.suffix.lower() in _FIGURE_SUFFIXES,
                f"--figure {path}: the name must end in .png, .svg or .pdf",
            )
        if role in _NON_IMAGE_OUTPUTS and is_image_name(path):
            raise BrightcliError("this output is not an image; specify another suffix", f"--{role} {path}")
    for path in request.summary_paths:
        _require_suffix("--summary", path, _SUMMARY_SUFFIXES)
        require(NAME_PLACEHOLDER not in str(path), f"--summary lists all items, so omit {NAME_PLACEHOLDER}")
    if request.output is None:
        require(
            not request.update or Output.REPORT in request.auxiliary_outputs,
            "--update reads the reports, so specify -o or --report",
        )
        require(request.output_format is None, "--format needs -o")
        return
    output = Path(request.output)
    is_file_name = is_image_name(output) and not request.output.endswith(("/", os.sep))
    if is_directory and not output.is_dir() and (output.exists() or is_file_name):
        raise BrightcliError(
            "expected a directory after -o, or a path with {name}, but this is a file name", str(output)
        )


def _require_suffix(option: str, path: Path, suffixes: Sequence[str]) -> None:
    require(
        path.suffix.lower() in suffixes, f"{option} {path}: the name must end in {' or '.join(suffixes[:2])}"
    )


def _resolve_output_format(request: Request, is_directory: bool) -> str | None:
    """Return the suffix that `--format` specifies, if it is given."""
    if request.output_format is None or request.output is None:
        return None
    suffix = f".{request.output_format.lstrip('.')}"
    require(
        suffix.lower() in WRITABLE_FORMATS,
        f"--format {request.output_format} is not a writable format; use tif, png, nii.gz or fits",
    )
    output = Path(request.output)
    require(
        is_directory
        or WRITABLE_FORMATS.get(split_name(output)[1].lower()) == WRITABLE_FORMATS[suffix.lower()],
        f"--format is for an output directory; the suffix of {output} selects its format",
    )
    return suffix


def _prepare_outputs(request: Request, plan: Plan) -> None:
    """Raise if an output collides with another file or a gate omits images; then create the directories."""
    paths_by_directory: dict[Path, Path] = {}
    names = [name for paths in request.inputs.values() for name in paths]
    input_directories = [parse_input_name(name).path for name in names if is_directory_input(name)]

    def iter_input_paths() -> Iterator[Path]:
        if request.manifest_path:
            yield request.manifest_path
        for job in plan.iter_jobs():
            yield from job.item.list_input_files()

    def iter_output_paths() -> Iterator[Path]:
        job_paths = (path for job in plan.iter_jobs() for path in job.item.outputs.values())
        for path in chain(filter(None, [plan.stamp_path]), request.summary_paths, job_paths):
            paths_by_directory[path.parent] = path
            yield path

    check_collisions(iter_input_paths(), iter_output_paths())
    if request.is_gated:
        for directory in input_directories:
            reject_nested_images(directory, [*input_directories, *paths_by_directory])
    for key in sorted(next(plan.iter_jobs()).item.shared_inputs, key=str):
        for path in list_input_files(request.inputs[key][0]):
            path.stat()  # a missing shared file raises once, not for each item
    for directory, path in paths_by_directory.items():
        try:
            if not directory.exists():
                directory.mkdir(parents=True, exist_ok=True)
            os.stat(os.path.join(directory, os.curdir))  # raises if it is a file
        except OSError as error:
            raise create_write_error(path, error) from error
