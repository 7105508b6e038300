"""The shape of the package: its imports, its packaging, and the cost of its plugin."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from fnmatch import fnmatch
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
MAY_IMPORT = {
    "reference": {"reference"},
    "device": {"device", "reference"},
    "reports": {"reports", "reference"},
    "conformance": {"conformance", "device", "reports", "reference"},
}


# Within a package, each part imports only those before it.
ORDER = {
    "reference": "base formats recipes layouts caches gemm bounds moe double_quantization gptq te "
    "graphcore trtllm",
    "device": "runtime codegen ops",
    "reports": "model views",
    "conformance": "core judging inputs ops strategies calling tracing diagnosis engine adapters "
    "tools policy plugin suite cli",
    "conformance.ops": "wording row_counts suspects cast layout scale quantize fused stats gemm "
    "cache attention moe torch_lines catalogue custom",
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in MAY_IMPORT
    for path in (ROOT / folder).rglob("*.py")
}


@cache
def imports_in(path):
    """Those inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
    return found


def imports_of(folder):
    return set().union(*map(imports_in, (ROOT / folder).rglob("*.py")))


def modules_used_by(module):
    names = (name.removeprefix("bitparity.") for name in imports_in(MODULES[module]))
    return {name if name in MODULES else name.rpartition(".")[0] for name in names} & set(MODULES)


def test_no_module_is_in_an_import_cycle():
    graph = {module: modules_used_by(module) for module in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("package", ORDER)
def test_a_part_imports_only_those_before_it(package):
    def place(module):
        return ORDER[package].split().index(module.removeprefix(f"{package}.").partition(".")[0])

    inside = {module for module in MODULES if module.startswith(f"{package}.")}
    uses = ((module, used) for module in inside for used in modules_used_by(module) & inside)
    assert [(module, used) for module, used in uses if place(used) > place(module)] == []


def test_the_diagnosis_knows_no_operation():
    assert not any(".ops." in name for name in imports_of("conformance/diagnosis"))


def test_no_folder_holds_more_than_twenty_files():
    files = (path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.*"))
    counts = Counter(
        path.parent for path in files if not path.match("__*") and path.suffix != ".pyc"
    )
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    ours = {name.split(".")[1] for name in imports_of(folder) if name.startswith("bitparity.")}
    assert ours <= MAY_IMPORT[folder]


def test_the_reference_needs_only_numpy_and_ml_dtypes():
    packages = {name.partition(".")[0] for name in imports_of("reference")}
    assert packages - set(sys.stdlib_module_names) == {"bitparity", "numpy", "ml_dtypes"}


def test_kernels_read_the_references_records_and_never_its_arithmetic():
    used = set().union(*(modules_used_by(name) for name in MODULES if name.startswith("device")))
    records = ["base.*", "*.table", "*record", "*.formulas", "*.tensor_scale_rules", "*.containers"]
    records += ["caches.schemes", "caches.batches"]
    from_reference = [
        name.removeprefix("reference.") for name in used if name.startswith("reference")
    ]
    assert [n for n in from_reference if not any(fnmatch(n, each) for each in records)] == []


def test_every_package_and_data_file_is_shipped():
    files = [
        p.relative_to(ROOT)
        for f in MAY_IMPORT
        for p in (ROOT / f).rglob("*")
        if p.is_file() and "__pycache__" not in p.parts
    ]
    packages = {path.parent for path in files if path.name == "__init__.py"}
    assert sorted(SETUPTOOLS["packages"]) == sorted(
        ".".join(["bitparity", *p.parts]) for p in packages
    )
    for path in files:
        package = next(parent for parent in path.parents if parent in packages)
        data = SETUPTOOLS["package-data"]
        patterns = [*data["*"], *data.get(".".join(["bitparity", *package.parts]), [])]
        is_module = path.suffix == ".py" and path.parent == package
        assert is_module or any(
            fnmatch(str(path.relative_to(package)), pattern) for pattern in patterns
        ), path


def test_the_plugin_is_inert_in_an_unrelated_project(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "from unittest import mock\n"
        "anything = mock.MagicMock()\n"
        "def test_nothing_heavy_is_loaded(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('bitparity')\n"
        "    assert not {'torch', 'cuda', 'numpy', 'pydantic'} & set(sys.modules)\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout
    assert "bitparity" not in done.stdout


def test_no_file_holds_an_unfinished_merge():
    folders = (*MAY_IMPORT, "docs", "examples", "benchmarks", "tests", "scripts", ".ci")
    files = [*ROOT.iterdir(), *(path for name in folders for path in (ROOT / name).rglob("*"))]
    marker = re.compile(rb"^(<{7}|>{7}) ", re.MULTILINE)
    assert [path for path in files if path.is_file() and marker.search(path.read_bytes())] == []
