import subprocess
import sys

import pytest

from bitparity.device.runtime.cache import cached_build
from bitparity.device.runtime.program import Program


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BITPARITY_CACHE_DIR", str(tmp_path / "cache"))


def test_an_entry_is_built_once_for_each_key():
    assert cached_build(["a"], lambda: b"first")[1] == b"first"
    assert cached_build(["a"], lambda: b"second")[1] == b"first"
    assert cached_build(["a", ""], lambda: b"third")[1] == b"third"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"X" + data[1:]]
)
def test_a_damaged_entry_is_built_again(damage):
    path, _ = cached_build(["a"], lambda: b"first")
    path.write_bytes(damage(path.read_bytes()))
    assert cached_build(["a"], lambda: b"healed")[1] == b"healed"
    assert cached_build(["a"], lambda: b"unused")[1] == b"healed"


def test_a_folder_that_cannot_be_written_does_not_stop_a_build(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BITPARITY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    path, contents = cached_build(["unwritable"], lambda: b"built")
    assert contents == b"built"
    assert path.read_bytes().startswith(b"built")


WORKER = """
import pathlib, time
from bitparity.device.runtime.cache import cached_build

def build():
    with open("builds", "a") as log:
        log.write("x")
    time.sleep(1)
    return b"built" * 100_000

with open("ready", "a") as ready:
    ready.write("x")
while pathlib.Path("ready").read_text() != "xxx":
    time.sleep(0.01)
assert cached_build(["shared"], build)[1] == b"built" * 100_000
"""


@pytest.mark.slow
def test_parallel_workers_share_one_build(tmp_path):
    workers = [subprocess.Popen([sys.executable, "-c", WORKER], cwd=tmp_path) for _ in range(3)]
    assert [worker.wait(timeout=300) for worker in workers] == [0] * 3
    assert (tmp_path / "builds").read_text() == "x"


def test_the_key_follows_nested_headers(tmp_path):
    for name, text in {
        "cast/a.cu": '#include "../common/b.cuh"',
        "common/b.cuh": '#include "c.cuh"',
        "common/c.cuh": "// one",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    program = Program(tmp_path / "cast/a.cu", ())
    before = program.fingerprint()
    (tmp_path / "common/c.cuh").write_text("// two")
    assert program.fingerprint() != before
