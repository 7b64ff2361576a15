"""Dependencies point one way, as docs/architecture.md draws them. Late imports count too."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python" / "narrowbit"

# A package may import only those of later rows.
PYTHON_LAYERS = [
    "__main__",
    "_cli",
    "_tune",
    "_bench",
    "_quality",
    "_api",
    "_optimize",
    "_diffusion",
    "_quantize",
    "_checkpoint",
    "_plan",
    "_selection _calibration _attention",
    "_nn compat",
    "ops _device",
    "_library",
    "_parsing",
    "_native _atomic_file _errors _file_names _heap _sizes _text_file",
]
CPP_MAY_INCLUDE = {
    "bindings": {"narrowbit", "ops"},
    "src/ops": {"narrowbit", "ops", "cpu", "cuda", "problems", "formats"},
    "src/cpu": {"narrowbit", "cpu", "problems", "formats"},
    "src/cuda": {"narrowbit", "cuda", "problems", "formats"},
    "src/problems": {"narrowbit", "problems", "formats"},
    "src/formats": {"narrowbit", "formats"},
    "include": {"narrowbit"},
}


def module_name(file):
    return ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


def python_imports():
    """Each module's imports of others, apart from the top one, which only hands out names."""
    files = {module_name(file): file for file in PACKAGE.rglob("*.py*") if file.suffix != ".pyc"}
    del files["__init__"]

    def imported(file):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    yield name if name.removeprefix("narrowbit.") in files else node.module

    return {
        module: {name.partition(".")[2] for name in imported(file) if name.startswith("narrowbit.")}
        for module, file in files.items()
    }


def cpp_files(folder):
    return [
        file for file in (ROOT / folder).rglob("*") if re.search(r"\.([ch]pp|cuh?)$", file.name)
    ]


def includes_of(file, brackets='"'):
    return re.findall(rf'^\s*#\s*include [{brackets}](.+?)[">]', file.read_text(), re.MULTILINE)


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


@pytest.fixture(scope="module")
def imports():
    return python_imports()


def test_python_packages_import_only_lower_ones(imports):
    depths = {name: depth for depth, row in enumerate(PYTHON_LAYERS) for name in row.split()}
    package_of = {module: module.partition(".")[0] for module in imports}
    assert set(package_of.values()) - depths.keys() == set(), "give each a row above"
    upward = [
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in others
        if package_of[other] != package_of[module]
        and depths[package_of[other]] <= depths[package_of[module]]
    ]
    assert upward == []


def test_python_modules_form_no_cycle(imports):
    assert "_checkpoint" in imports["_quantize.swap"]  # a late import, so those are seen
    assert cycle_in(imports) is None


def test_every_cpp_folder_has_a_layer():
    folders = {f"src/{path.name}" for path in (ROOT / "src").iterdir() if path.is_dir()}
    assert folders | {"include", "bindings"} == CPP_MAY_INCLUDE.keys()


@pytest.mark.parametrize("folder", CPP_MAY_INCLUDE)
def test_cpp_includes_only_lower_layers(folder):
    included = [(file, name) for file in cpp_files(folder) for name in includes_of(file)]
    upward = [
        f"{file.relative_to(ROOT)} includes {name}"
        for file, name in included
        if name.partition("/")[0] not in CPP_MAY_INCLUDE[folder]
        and "/" in name  # others lie beside the file
    ]
    assert included
    assert upward == []


def test_cpp_headers_form_no_cycle():
    roots = ("include", "src", "bindings")
    files = {str(file.relative_to(ROOT / root)): file for root in roots for file in cpp_files(root)}
    assert cycle_in({name: includes_of(file) for name, file in files.items()}) is None


@pytest.mark.parametrize(
    ("pattern", "home"),
    [(r"Python\.h|dlpack/.*", "bindings"), (r"cuda.*\.h", "src/cuda"), (r"(torch|ATen)/.*", None)],
)
def test_foreign_headers_stay_in_their_layer(pattern, home):
    users = {
        folder
        for folder in CPP_MAY_INCLUDE
        for file in cpp_files(folder)
        if any(re.fullmatch(pattern, name) for name in includes_of(file, '<"'))
    }
    assert users == {home} - {None}
