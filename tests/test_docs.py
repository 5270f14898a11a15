"""The manual and the help agree with the code, and their examples run."""

import glob
import re
import shlex
from importlib import import_module

import pytest

import brightcli
from brightcli.cli import app
from tests.support.cli import ROOT, parse_strict_json

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MODULES = {name: import_module(f"brightcli.cli.{name}") for name in app.COMMANDS}


@pytest.fixture
def sample_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sample_data").symlink_to(ROOT / "sample_data")


def get_command_sections(page, command):
    """Return the text of the sections of `page` that describe `command`."""
    sections = (section.partition("\n") for section in PAGES[page].split("\n## ")[1:])
    return "\n".join(
        text for title, _, text in sections if title == "Every command" or command in title.split()
    )


def extract_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.parametrize("command", app.COMMANDS)
def test_option_reference_matches_command(command):
    options = {
        name for parameter in app.load_command(command).params for name in parameter.opts if name[0] == "-"
    }
    first_cells = re.findall(r"^\| (`.*?`) \|", get_command_sections("commands.md", command), re.MULTILINE)
    assert set(re.findall(r"`(-[-\w]+)", " ".join(first_cells))) == options


def iter_keys(record):
    for key, value in record.items():
        yield key
        for entry in value if isinstance(value, list) else ():
            yield from iter_keys(entry) if isinstance(entry, dict) else ()


@pytest.mark.parametrize(
    "lines",
    [
        ["normalize {cells} --method irmad -o o.tif", "normalize --joint sample_data/boards -o o"],
        ["subtract {cells} -o o.tif", "fuse o.tif -o f.tif"],
        ["detect {cells} -o o.tif --map p.tif", "threshold p.tif -o t.tif"],
    ],
)
def test_report_reference_matches_report_keys(sample_workspace, capsys, lines):
    keys = set()
    for line in lines:
        app.run(
            [*line.format(cells="sample_data/cells_before.tif sample_data/cells_after.tif").split(), "--json"]
        )
        keys |= set(iter_keys(parse_strict_json(capsys.readouterr().out)))
    text = get_command_sections("reports.md", lines[0].split()[0])
    first_cells = " ".join(re.findall(r"^\| (`.*?`) \|", text, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) <= keys <= set(re.findall(r"`(\w+)`", text))


SCRIPTS = {f"{name} --help": module.EXAMPLES for name, module in (MODULES | {"brightcli": app}).items()} | {
    page: script
    for page in PAGES
    if (
        script := "\n".join(
            block for block in extract_examples(page, "sh") if re.search("brightcli .*sample_data", block)
        )
    )
}


@pytest.mark.parametrize("source", SCRIPTS)
def test_command_examples_run(sample_workspace, source):
    lines = [
        shlex.split(line.split(" | ")[0], comments=True)
        for line in SCRIPTS[source].replace("\\\n", "").split("\n")
    ]
    for line in lines:
        if line and line[0].endswith("brightcli"):
            arguments = [argument for word in line[1:] for argument in (sorted(glob.glob(word)) or [word])]
            has_gate = any(word.startswith("--fail-") for word in line)
            assert app.run(arguments) in (0, int(has_gate)), line


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "sample_data" in "".join(extract_examples(page, "python"))]
)
def test_python_examples_run(sample_workspace, page):
    namespace = {}
    exec("\n".join(extract_examples(page, "python")), namespace)
    assert any(type(value).__name__ in brightcli.__all__ for value in namespace.values())


def test_python_page_documents_every_export():
    assert [name for name in brightcli.__all__ if f"`{name}" not in PAGES["python.md"]] == []
