"""The stored benchmark records, and the page that is written from them."""

import json
import re
import runpy
from pathlib import Path

import pytest
import recording

ROOT = Path(__file__).parents[2]


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "FOLDER", tmp_path / "records")
    recording.FOLDER.mkdir()


def test_the_performance_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/write_performance.py"))["page"]()
    fix = "run: python docs/write_performance.py > docs/performance.md"
    assert (ROOT / "docs/performance.md").read_text(encoding="utf-8") == page, fix


def test_each_record_is_shown_once():
    template = (ROOT / "benchmarks/performance.md.jinja").read_text(encoding="utf-8")
    patterns = re.findall(r'table\("(.*?)"', template)
    shown = [path.stem for each in patterns for path in recording.FOLDER.glob(f"{each}.json")]
    assert sorted(shown) == sorted(recording.load())


def test_a_cell_holds_one_figure():
    rows = [row for record in recording.load().values() for row in record.rows.values()]
    assert [cell for row in rows for cell in row.values() if ";" in str(cell)] == []


@pytest.mark.usefixtures("empty_folder")
def test_a_script_stores_its_figures_with_its_command(monkeypatch):
    monkeypatch.setattr("sys.argv", ["/somewhere/speed.py", "--seed", "3"])
    recording.save("speed", {"cast": {"Time": "3 s", "Calls": 1200}})
    record = recording.load()["speed"]
    assert record.command == "python benchmarks/speed.py --seed 3"
    assert record.rows == {"cast": {"Time": "3 s", "Calls": 1200}}
    assert not record.copied


@pytest.mark.usefixtures("empty_folder")
def test_a_bench_file_becomes_a_record_for_each_table_that_it_timed(tmp_path):
    def job(name, kernel, **fields):
        return {"job": name, "kernel": kernel, "operations": 0, "peers": []} | fields

    ours, peer = {"milliseconds": 2.0}, {"name": "torch", "milliseconds": 3.0}
    bench = {
        "machine": {"gpu": "NVIDIA H100", "torch": "torch 2.11", "compiler": "NVRTC 13.0"},
        "size": 256,
        "copy_bytes_per_second": 2e9,
        "measurements": [
            job("cast/e4m3fn", ours, bytes_moved=1e6, peers=[peer]),
            job("gemm/fp8", ours, operations=8e9),
            job("pack/nibbles", None),
            job("cast/e4m3fn 16x7168", ours, peers=[{"name": "te.cast", "milliseconds": 1.0}]),
        ],
    }
    (tmp_path / "bench.json").write_text(json.dumps(bench))
    recording.save_bench(tmp_path / "bench.json", "H100")
    cast = {"Time": "2000.0 µs", "Share of copy speed": "25%", "Against its peer": "1.50x torch"}
    assert {name: record.rows for name, record in recording.load().items()} == {
        "conversions-h100": {"`cast/e4m3fn`": cast},
        "fp8-gemm-h100": {"`gemm/fp8`": {"Time": "2000.0 µs", "TFLOP/s": "4"}},
    }
    recording.save_twins(tmp_path / "bench.json", "H100")
    cells = {"16 x 7168": "0.50x", "256 x 256": "1.50x", "Fastest twins": "te, torch"}
    assert recording.load()["twins-h100"].rows == {"`cast/e4m3fn`": cells}


@pytest.mark.usefixtures("empty_folder")
def test_the_weight_only_table_has_a_column_for_each_peer(tmp_path):
    times = {"torch.mm, a": 1.0, "vllm.marlin_gemm as b": 3.0, "torch.mm, c": 4.0}
    job = {
        "job": "gemm/weight_only+group-128+split_k-4 16x64x256",
        "kernel": {"milliseconds": 2.0},
        "peers": [{"name": name, "milliseconds": taken} for name, taken in times.items()],
    }
    machine = {"gpu": "NVIDIA H100", "torch": "torch 2.11", "compiler": "NVRTC 13.0"}
    bench = {"machine": machine, "size": 256, "copy_bytes_per_second": 2e9, "measurements": [job]}
    (tmp_path / "bench.json").write_text(json.dumps(bench))
    recording.save_bench(tmp_path / "bench.json", "H100")
    cells = {"Time": "2000.0 µs", "Against Marlin": "1.50x", "Against cuBLAS": "0.50x"}
    row = "int4 in groups of 128, K = 256, N = 64, M = 16"
    assert recording.load()["weight-only-gemm-h100"].rows == {row: cells}
