"""The changes that `benchmarks/mutants.py` makes, and its table of tests."""

import ast
from pathlib import Path

import pytest
from mutation import covering
from mutation.edits import edits_of

ROOT = Path(__file__).parents[1]


def changed_lines(path, text):
    path.write_text(text)
    return {edit.after for edit in edits_of(path, seed=0)}


def test_only_code_that_the_host_compiles_is_changed(tmp_path):
    source = "#ifdef __CUDA_ARCH__\nint a = 1;\n#endif\nbool b = c < 0xFu;  // 1 + 1\n"
    assert changed_lines(tmp_path / "k.cu", source) == {
        "bool b = c <= 0xFu;  // 1 + 1",
        "bool b = c < 16u;  // 1 + 1",
    }


def test_strings_and_floats_stay_as_they_are(tmp_path):
    source = '"""1\n2 + 3"""\nx = f("4 + 5") + 0.5\n'
    assert changed_lines(tmp_path / "m.py", source) == {'x = f("4 + 5") - 0.5', 'x = f("4 + 5")'}


def test_a_seed_decides_the_order_of_edits_that_all_parse():
    path = ROOT / "reference/formats/rounding.py"
    edits = edits_of(path, seed=0)
    assert edits == edits_of(path, seed=0) != edits_of(path, seed=1)
    original = ast.dump(ast.parse(path.read_text()))
    assert all(ast.dump(ast.parse(e.applied_to(path.read_text()))) != original for e in edits)


def test_the_table_names_tests_that_exist():
    tables = (covering.KERNELS, covering.REFERENCE)
    files = {s for table in tables for steps in table.values() for s in steps if s.endswith(".py")}
    assert [name for name in files if not (ROOT / "tests" / name).exists()] == []


@pytest.mark.parametrize(
    ("files", "table"),
    [
        (covering.kernel_files(ROOT), covering.KERNELS),
        (covering.reference_files(ROOT), covering.REFERENCE),
    ],
    ids=["kernels", "reference"],
)
def test_every_file_has_tests_and_every_pattern_a_file(files, table):
    assert all(covering.steps_for(path, table) for path in files)
    stems = [path.with_suffix("") for path in files]
    patterns = " ".join(table).split()
    assert [each for each in patterns if not any(stem.match(each) for stem in stems)] == []
