"""The import graph: layers, library ownership and cycles. Deferred and type-only imports count too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Every layer may import these top-level modules. "" is the package itself, which has `__version__`.
SHARED_MODULES = {"", "errors", "settings", "provenance", "structures", "version"}
ALLOWED_LAYERS = {
    "cli": {"batch", "commands", "reports", "formats", "engine", "spatial", "blocks"},
    "batch": {"commands", "reports", "formats", "engine", "spatial", "blocks"},
    "commands": {"reports", "formats", "engine", "spatial", "blocks"},
    "api": {"reports", "engine", "spatial", "blocks"},
    "reports": {"engine", "spatial", "blocks"},
    "formats": {"spatial", "blocks"},
    "engine": {"spatial", "blocks"},
    "spatial": {"blocks"},
    "blocks": set(),
}
LAYERS_BELOW_CLI = set(ALLOWED_LAYERS) - {"cli"}
LIBRARY_OWNERS = {
    **dict.fromkeys(("typer", "rich"), frozenset({"cli"})),
    **dict.fromkeys(("dask", "distributed", "multiprocessing"), frozenset({"batch"})),
    **dict.fromkeys(("tifffile", "imagecodecs", "nibabel", "pydicom"), frozenset({"formats"})),
    **dict.fromkeys(("astropy", "rasterio"), frozenset({"formats", "spatial"})),
    **dict.fromkeys(("cv2", "skimage"), LAYERS_BELOW_CLI),
    "matplotlib": {"reports"},
    "PIL": {"formats", "reports"},
}
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "brightcli").rglob("*.py")
}


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path}:{node.lineno}: relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULE_PATHS else node.module


def get_layer(module):
    return module.partition(".")[2].partition(".")[0]


@pytest.fixture(scope="module")
def import_graph():
    return {module: set(iter_imported_modules(path)) for module, path in MODULE_PATHS.items()}


def test_every_module_is_in_a_layer_or_shared():
    assert set(map(get_layer, MODULE_PATHS)) == {*ALLOWED_LAYERS, *SHARED_MODULES, "__main__"}


@pytest.mark.parametrize("layer", [*ALLOWED_LAYERS, *sorted(SHARED_MODULES - {""})])
def test_layer_imports_only_lower_layers(import_graph, layer):
    allowed_layers = {layer, *ALLOWED_LAYERS.get(layer, ()), *SHARED_MODULES}
    violations = [
        (module, imported)
        for module, imports in import_graph.items()
        for imported in imports & MODULE_PATHS.keys()
        if get_layer(module) == layer and get_layer(imported) not in allowed_layers
    ]
    assert violations == []


@pytest.mark.parametrize("library", LIBRARY_OWNERS)
def test_library_is_imported_only_by_its_owners(import_graph, library):
    violations = [
        (module, imported)
        for module, imports in import_graph.items()
        for imported in imports
        if imported.partition(".")[0] == library and get_layer(module) not in LIBRARY_OWNERS[library]
    ]
    assert violations == []


def test_import_graph_has_no_cycle(import_graph):
    order = list(TopologicalSorter(import_graph).static_order())  # raises CycleError, which names the cycle
    assert order.index("brightcli.blocks") < order.index("brightcli.cli.execute")
