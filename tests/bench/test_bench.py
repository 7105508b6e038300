"""`bitparity bench` on the host target: what is checked, timed, saved and refused."""

import json
import sys
from functools import partial
from importlib import metadata
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from command import ROOT

from bitparity import device
from bitparity import reference as ref
from bitparity.conformance import implements
from bitparity.conformance.adapters.libraries import discovery
from bitparity.conformance.adapters.libraries.for_vllm import gemms
from bitparity.conformance.cli.measuring import Benchmark, run_bench
from bitparity.conformance.core.settings import RunOptions
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.tools.bench import table, twins
from bitparity.conformance.tools.bench.adapter_moves import MovesMadeOnce
from bitparity.conformance.tools.bench.job import Job, Workbench
from bitparity.device.runtime.targets import get_target
from bitparity.reference.base.errors import InputError

HOST = Workbench(get_target("host"), 256)


@pytest.fixture(autouse=True)
def libraries(monkeypatch):
    """The adapters by name. No real library is imported."""
    adapters = {}
    monkeypatch.setattr(twins, "library_names", lambda: adapters)
    monkeypatch.setattr(discovery, "library_names", lambda: adapters)
    monkeypatch.setattr(discovery, "_adapter", adapters.get)
    return adapters


def bench(out, *specs, pattern=None, size=None, peers=False, against=(), **selected):
    options = RunOptions("host", specs=specs, **selected)
    status = run_bench(options, pattern, size, peers, out, against)
    return status, json.loads((out / "bench.json").read_text())


@pytest.mark.slow
def test_every_job_has_its_own_name_and_is_checked_and_timed(tmp_path, capsys):
    status, record = bench(tmp_path)
    names = [each["job"] for each in record["measurements"]]
    assert (status, record["version"]) == (0, 1)
    assert len(set(names)) == len(table.in_tree_jobs(HOST))
    skipped = [each["job"] for each in record["measurements"] if each["skipped"]]
    assert skipped == [name for name in names if "wgmma" in name]
    for each in (each for each in record["measurements"] if not each["skipped"]):
        assert each["checked_elements"] > 0
        assert each["kernel"]["milliseconds"] > 0
    mxfp4 = record["measurements"][names.index("quantize/mxfp4.floor")]
    assert mxfp4["bytes_moved"] == 256 * 256 * (2 + 1 / 2 + 1 / 32)
    assert "says nothing about a GPU" in capsys.readouterr().out


def test_a_wrong_kernel_is_explained_and_not_timed(tmp_path, capsys):
    status, record = bench(tmp_path, str(ROOT / "examples/faulty_mxfp4.py"))
    assert status == 1
    assert record["measurements"][0]["kernel"] is None
    assert "ties" in capsys.readouterr().out


def test_a_users_cuda_kernel_is_checked_whole_and_timed_beside_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_JOB_LISTS", ())
    status, record = bench(tmp_path, str(ROOT / "examples/cuda_mxfp8.cu"), size=512, peers=True)
    assert status == 0
    for found, elements in zip(record["measurements"], (512 * 512, 7168, 16 * 7168), strict=True):
        assert found["checked_elements"] == elements * (1 + 1 / 32)
        assert [peer["name"] for peer in found["peers"]] == ["bitparity"]


def test_a_users_gemm_is_timed_on_our_inputs_beside_ours_and_the_dequantised_product(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "from bitparity import device\n"
        "def right(x, weight, scales):\n"
        "    codes = device.unpack(weight, 'ft.sm80.int4', (len(weight), len(scales)))\n"
        "    return (x.float() @ (codes * scales).float()).to(x.dtype)\n"
        "def wrong_when_wide(x, weight, scales):\n"
        "    return right(x, weight, scales) * (1 + (len(scales) > 400))\n"
        "def refuses_when_wide(x, weight, scales):\n"
        "    assert len(scales) < 400, 'too wide'\n"
        "    return right(x, weight, scales)\n"
    )
    chosen = {"contract": "gemm/weight_only", "pattern": "16x448x128", "peers": True}
    status, record = bench(tmp_path, f"{tmp_path}/mine.py:right", **chosen)
    (found,) = record["measurements"]
    assert status == 0
    assert {peer["name"][:9] for peer in found["peers"]} == {"bitparity", "torch.mm,"}
    for timing in (found["kernel"], *found["peers"]):
        assert 1e-3 < timing["error"] < 4e-3
        assert timing["share_equal_to_kernel"] > 0.98
    assert bench(tmp_path, f"{tmp_path}/mine.py:wrong_when_wide", **chosen)[0] == 1
    status, record = bench(tmp_path, f"{tmp_path}/mine.py:refuses_when_wide", **chosen)
    assert status == 1
    assert "it raises AssertionError: too wide" in record["measurements"][0]["failure"]


def test_a_kernel_that_declares_its_shapes_is_timed_at_them(tmp_path):
    example = str(ROOT / "examples/torch_mxfp4.py")
    _, record = bench(tmp_path, example, keywords=["shapes=[(3, 64)]"])
    assert record["measurements"][0]["checked_elements"] == 3 * (64 + 2)


@pytest.mark.parametrize(
    ("contract", "multiple_of", "label", "operations"),
    [
        ("cast/e5m2", (1, 32), "from bfloat16", 0),
        ("cast/e5m2", (1, 48), "256x288", 0),
        ("gemm/fp8", (48, 16, 16), "144x128x128", 2 * 144 * 128 * 128),
    ],
)
def test_a_kernel_is_timed_at_sizes_that_it_takes(contract, multiple_of, label, operations):
    options = {"out_dtype": "bfloat16"} if operations else {}
    kernel = make_kernel(print, contract, multiple_of=multiple_of, **options)
    (job,) = table.jobs_for(kernel, HOST)
    assert (job.label, job.operations) == (f"print {label}", operations)


def test_at_a_gpus_size_the_jobs_have_the_shapes_of_serving():
    names = [table.name_of(job) for job in table.in_tree_jobs(Workbench(HOST.target, 16384))]
    assert len(set(names)) == len(names)
    squares = [
        name for name in names if name.startswith(("quantize/", "fused/")) and " " not in name
    ]
    assert {f"{name} {rows}x7168" for name in squares for rows in (256, 4096)} <= set(names)
    without_one_row = {name for name in squares if f"{name} 1x7168" not in names}
    in_bands = ("16x16.te", "128x1.deepgemm", "128x128.deepgemm", "128x128.te", "int4.gptq")
    assert [name for name in without_one_row if not name.endswith(in_bands)] == []
    in_groups = {name.split()[1] for name in names if "weight_only" in name and "group" in name}
    layers = ("4096x4096", "4096x14336", "28672x8192")
    assert in_groups == {f"{rows}x{layer}" for rows in (1, 16, 128) for layer in layers}


def test_a_librarys_claims_to_the_same_work_are_peers(tmp_path, libraries, capsys):
    def acme(device_name):
        def claim(name, recipe, **keywords):
            def kernel(x):
                shapes.add(tuple(x.shape))
                return device.quantize(x, "fp8_row.vllm")

            return implements(f"quantize/{recipe}", name=name, **keywords)(kernel)

        yield claim("same", "fp8_row.vllm")
        yield claim("other_recipe", "fp8_row.sglang", scale_layout="column_major")
        yield claim("in_pairs", "fp8_row.vllm", multiple_of=(2, 1))
        yield claim("narrow", "fp8_row.vllm", max_shape=4096)
        yield claim("other_dtype", "fp8_row.vllm", dtypes=["float16"])
        yield claim("other_rounding", "fp8_row.vllm", rounding="toward_zero")
        yield claim("other_codes", "int8_row.vllm")
        yield claim("other_blocks", "fp8_1x128.vllm")
        yield claim("other_framework", "fp8_row.vllm", framework="numpy")

    def absent(device_name):
        raise ImportError("No module named 'absent'")

    shapes = set()
    libraries.update(acme=acme, absent=absent)
    (tmp_path / "mine.py").write_text(
        "from bitparity import device\nf = lambda x: device.quantize(x, 'fp8_row.vllm')\n"
    )
    chosen = {"contract": "quantize/fp8_row.vllm", "pattern": "ReLU", "size": 512, "peers": True}
    status, record = bench(tmp_path, f"{tmp_path}/mine.py:f", **chosen)
    always = {"bitparity", "same"}
    always.add("other_recipe as quantize/fp8_row.sglang+scale_layout-column_major")
    assert status == 0
    assert [{peer["name"] for peer in each["peers"]} for each in record["measurements"]] == [
        always | {"in_pairs", "narrow"},
        always,
        always | {"in_pairs"},
    ]
    assert shapes == {(512, 512), (1, 7168), (16, 7168)}
    assert "No peers from absent." in capsys.readouterr().out


def test_against_keeps_the_jobs_and_the_peers_of_one_library(tmp_path, libraries):
    def library(name):
        claim = implements("quantize/fp8_row.sglang", name=name)
        return lambda device_name: [claim(lambda x: device.quantize(x, "fp8_row.vllm"))]

    libraries.update(acme=library("acme"), other=library("other"))
    chosen = {"peers": True, "against": ["acme"]}
    _, record = bench(tmp_path, pattern="ReLU 1x or quantize/mxfp4", **chosen)
    (found,) = record["measurements"]
    assert found["job"] == "quantize/fp8_row.vllm after ReLU 1x7168"
    assert [peer["name"] for peer in found["peers"]] == ["acme as quantize/fp8_row.sglang"]
    with pytest.raises(InputError, match="none of these jobs has a twin in acme"):
        bench(tmp_path, pattern="quantize/mxfp4", **chosen)


def test_an_adapters_copy_is_made_once_and_the_librarys_own_every_time():
    given, copied = [], []

    def library(y):
        given.append(y)
        copied.append(y.clone())

    adapter = {"__name__": f"{gemms.__package__}.example", "library": library}
    exec("def kernel(x): library(x.clone())", adapter)
    call = MovesMadeOnce(partial(adapter["kernel"], torch.ones(3)))
    call()
    call()
    assert (len(set(map(id, given))), len(set(map(id, copied)))) == (1, 3)


def test_weights_that_a_library_packs_are_packed_once():
    library = torch.library.Library("bench_example", "DEF")
    library.define("machete_prepack_B(Tensor b) -> Tensor")
    library.impl("machete_prepack_B", torch.clone, "CPU")
    call = MovesMadeOnce(partial(torch.ops.bench_example.machete_prepack_B, torch.ones(3)))
    assert call() is call()


def test_marlin_gets_the_same_weights_in_its_own_layout(tmp_path, libraries, monkeypatch):
    def marlin_gemm(a, b_q_weight, b_scales, size_n, size_k, **others):
        codes = ref.unpack(b_q_weight.numpy(), "marlin.int4", (size_k, size_n)).astype("int8") - 8
        bits = b_scales.view(torch.int16).numpy()
        scales = torch.from_numpy(ref.unpack(bits, "marlin.scales", bits.shape))
        weights = torch.from_numpy(codes) * scales.view(a.dtype).repeat_interleave(128, 0)
        return (a.float() @ weights.float()).to(a.dtype)

    types = SimpleNamespace(scalar_types=SimpleNamespace(uint4b8=None))
    monkeypatch.setitem(sys.modules, "vllm._custom_ops", SimpleNamespace(marlin_gemm=marlin_gemm))
    monkeypatch.setitem(sys.modules, "vllm.scalar_type", types)
    monkeypatch.setattr(metadata, "version", lambda distribution: "0.36.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    processors = SimpleNamespace(multi_processor_count=2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: processors)
    libraries.update(vllm=gemms.kernels)
    (found,) = bench(tmp_path, pattern="16x128x256", peers=True)[1]["measurements"]
    (marlin,) = (peer for peer in found["peers"] if peer["name"].startswith("vllm.marlin_gemm as"))
    assert marlin["error"] < 4e-3
    assert marlin["share_equal_to_kernel"] > 0.98
    ((machete, why),) = found["peers_left_out"].items()
    assert (machete.split()[0], "machete_prepack_B" in why) == ("vllm.machete_mm", True)


def test_the_first_releases_file_opens_whole():
    stored = (ROOT / "tests/data/bench-1.json").read_text()
    assert Benchmark.model_validate_json(stored).model_dump() == json.loads(stored)


def test_a_run_that_times_nothing_fails(tmp_path):
    assert bench(tmp_path, pattern="wgmma")[0] == 1


def test_results_are_set_side_by_side_and_a_broken_peer_is_named(tmp_path, monkeypatch):
    def missing(codes):
        raise ImportError("no such library")

    codes = torch.arange(120, dtype=torch.uint8).reshape(4, 30)
    values = codes.view(torch.float8_e4m3fn).float()
    job = Job(
        contract="decode/e4m3fn",
        arguments=lambda: (codes,),
        peers={"missing": missing, "doubling": lambda codes: lambda: 2 * values},
        exact=lambda codes: values[-2:].double(),
    )
    monkeypatch.setattr(table, "_JOB_LISTS", (lambda bench: [job],))
    (found,) = bench(tmp_path, peers=True)[1]["measurements"]
    assert found["peers_left_out"] == {"missing": "ImportError: no such library"}
    assert found["kernel"]["error"] == 0
    # Only the zero is its own double.
    assert (found["peers"][0]["error"], found["peers"][0]["share_equal_to_kernel"]) == (1, 1 / 120)
    saved = safetensors.torch.load_file(tmp_path / "results.safetensors")
    assert torch.equal(saved["decode/e4m3fn: doubling"], 2 * saved["decode/e4m3fn: bitparity"])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"pattern": "nothing"}, r"(?s)in no job's name.*fused/cast"),
        ({"against": ["acme"]}, "drop one"),
        ({"size": 300}, "multiple of 256"),
        ({"size": 1 << 20}, "from 256 to 32768"),
        ({"contract": "cast/e4m3fn"}, "name one"),
    ],
)
def test_a_wrong_call_is_refused(tmp_path, keywords, message):
    with pytest.raises(InputError, match=message):
        bench(tmp_path, **keywords)
