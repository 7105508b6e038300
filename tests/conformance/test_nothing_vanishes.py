"""Faults that one part of a run could hide from another."""

import ctypes
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from command import statuses

from bitparity import reference as ref
from bitparity.conformance import assert_matches, check, cuda_kernel, implements
from bitparity.conformance.adapters.loading import load_kernels
from bitparity.conformance.calling.memory import can_fence
from bitparity.reports import Record, diff_records, read_record
from bitparity.reports.model.record import Environment
from zoo import parts

E5M2, FP4 = "cast/e5m2", "quantize/mxfp4.floor"
BF16 = {"dtypes": "bfloat16"}
HEADER = """
import pytest, torch
from bitparity.conformance import implements
claim = lambda **more: implements("cast/e5m2", dtypes=["bfloat16"], **more)
@claim()
def right(x): return x.to(torch.float8_e5m2)
"""


def cast(x):
    return x.to(torch.float8_e5m2)


def zeros(x):
    return torch.zeros(x.shape, dtype=torch.uint8)


def under_pytest(folder, source, *arguments):
    (folder / "test_kernels.py").write_text(HEADER + textwrap.dedent(source))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


HIDDEN = """
@torch.no_grad()
@claim()
def wrapped(x): return torch.zeros(x.shape, dtype=torch.uint8)

class Kernels:
    @staticmethod
    @claim()
    def in_class(x): return torch.zeros(x.shape, dtype=torch.uint8)

for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
    @claim(name=f"loop_{dtype}")
    def in_loop(x, dtype=dtype): return x.to(dtype)

def negated(function):
    import functools
    return functools.wraps(function)(lambda x: function(-x))

@negated
@claim()
def spoilt_by_its_wrapper(x): return x.to(torch.float8_e5m2)

beside_its_function = negated(right)
"""
HIDDEN_STATUSES = {
    "right": "pass",
    "wrapped": "fail",
    "in_class": "fail",
    "loop_torch.float8_e4m3fn": "error",
    "loop_torch.float8_e5m2": "pass",
    "spoilt_by_its_wrapper": "fail",
}


def by_kernel(folder):
    return {result.kernel: result.status for result in read_record(folder).results}


@pytest.mark.slow
def test_check_runs_every_claim_and_replay_finds_it_again(call, tmp_path):
    (tmp_path / "hidden.py").write_text(HEADER + HIDDEN)
    assert call("check", "hidden.py", "-k", "tiny")[0] == 1
    assert by_kernel(tmp_path / "bitparity-report") == HIDDEN_STATUSES
    (saved,) = (tmp_path / "bitparity-report/failures").glob("*in_class*")
    status, printed = call("replay", saved)
    assert (status, "FAILED in_class" in printed) == (1, True)


@pytest.mark.slow
def test_pytest_runs_every_claim(tmp_path):
    assert under_pytest(tmp_path, HIDDEN, "-k", "tiny", "--parity-out=out").returncode == 1
    assert by_kernel(tmp_path / "out") == HIDDEN_STATUSES


@pytest.mark.parametrize(
    "source",
    [
        "@(lambda f: lambda x: f(-x))\n@claim()\ndef lost(x): return right(x)",
        "@claim()\ndef lost(x): return x\ndef lost(x): return right(x)",
    ],
    ids=["an opaque decorator", "a later definition"],
)
def test_a_claim_whose_name_was_taken_is_refused(tmp_path, source):
    (tmp_path / "taken.py").write_text(HEADER + source)
    with pytest.raises(ref.InputError, match="lost claims cast/e5m2, but another decorator"):
        load_kernels(str(tmp_path / "taken.py"), None, {})


def test_check_takes_the_claims_under_a_wrapper():
    wrapper = torch.no_grad()(implements(E5M2, **BF16)(lambda x: zeros(x)))
    assert statuses(check(wrapper, only="tiny").results) == {"tiny": "fail"}


def annotation(name, marker="//"):
    launch = f"{name}<T><<<1, 1>>>(x, codes, numel)"
    return f'{marker} bitparity: contract = "{E5M2}"\n{marker} bitparity: launch = "{launch}"\n'


def test_adjacent_and_doxygen_comments_are_each_a_kernel(tmp_path):
    path = tmp_path / "three.cu"
    path.write_text(annotation("a") + annotation("b") + "\n" + annotation("c", "///"))
    assert [kernel.name for kernel in load_kernels(str(path), None, {})] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (annotation("a") + f"/*\n{annotation('b', ' *')}*/", "that claim would not be run"),
        (annotation("a") + "int n; " + annotation("b"), "that claim would not be run"),
        (annotation("a") + "// bitparity: alignment = 4\n" * 2, "alignment is given twice"),
    ],
)
def test_a_comment_that_would_be_dropped_is_refused(tmp_path, text, message):
    (tmp_path / "k.cu").write_text(text)
    with pytest.raises(ref.InputError, match=message):
        load_kernels(str(tmp_path / "k.cu"), None, {})


@pytest.mark.slow
def test_a_kernel_that_cannot_run_fails_unless_its_owner_skips_it(tmp_path):
    source = """
    def test_something_else(): pass
    @pytest.mark.skipif("SKIP" in __import__("sys").argv[-1], reason="no GPU")
    @claim(device="cuda:99")
    def absent(x): return x
    """
    failing, skipping = (
        under_pytest(tmp_path, source, "-k", "tiny or something", f"--parity-out={word}")
        for word in ("RUN", "SKIP")
    )
    assert (failing.returncode, skipping.returncode) == (1, 0), failing.stdout + skipping.stdout
    assert "device is 'cuda:99'" in failing.stdout
    assert read_record(tmp_path / "RUN").environment.target == "cpu"


@pytest.mark.slow
def test_a_kernel_on_which_nothing_was_compared_fails_the_run(tmp_path):
    source = "def test_something_else(): pass\n@claim()\ndef other(x): return x"
    done = under_pytest(tmp_path, source, "-k", "something or right and tiny or other and streams")
    assert done.returncode == 1
    assert "Nothing was compared on this kernel (streams: it needs a GPU)" in done.stdout

    twice = implements(E5M2, name="wide", dtypes="float32")(lambda x: cast(x))
    assert not check(implements(E5M2, **BF16)(twice), only="exhaustive").passed
    marked = implements(E5M2, name="wide", dtypes="float32", skip="exhaustive")(lambda x: cast(x))
    assert check(implements(E5M2, **BF16)(marked), only="exhaustive").passed


@pytest.mark.parametrize(
    "stop", [pytest.skip, pytest.xfail, sys.exit, lambda why: [][0]], ids=range(4)
)
def test_what_stops_one_dtype_is_an_error_and_stops_no_other(stop):
    def kernel(x, rest):
        return stop("no float16") if x.dtype == torch.float16 else rest(x)

    keywords = {"dtypes": ["float16", "bfloat16"], "only": "tiny"}
    (right,) = check(lambda x: kernel(x, cast), E5M2, **keywords).results
    (wrong,) = check(lambda x: kernel(x, zeros), E5M2, **keywords).results
    assert (right.status, right.elements > 0, right.mismatches) == ("error", True, 0)
    assert (wrong.status, wrong.mismatches > 0) == ("fail", True)
    assert "Also: It raises on float16" in wrong.reason


def spoils_its_input(when):
    def kernel(x):
        codes = cast(x)
        if when(x):
            x[..., -1:] = 7
        return codes

    return kernel


@pytest.mark.parametrize(
    ("name", "when"),
    [
        ("nonfinite", lambda x: x.isnan().any()),
        ("shapes", lambda x: x.ndim == 3),
        ("strides", lambda x: not x.is_contiguous()),
        ("sizes", lambda x: x.shape == (1, 7168)),
    ],
)
def test_inputs_are_compared_after_every_call(name, when):
    (result,) = check(spoils_its_input(when), E5M2, only=name, **BF16).results
    assert (result.status, result.failure.cause.text) == ("fail", "it changes its input x")


@pytest.mark.skipif(not can_fence(), reason="this system calls every page present")
@pytest.mark.parametrize(
    ("offset", "where"), [("n + 64", "past the end"), ("-1", "before the start"), ("n - 1", None)]
)
def test_a_stray_read_that_changes_no_output_is_caught_on_a_cpu(tmp_path, offset, where):
    (tmp_path / "k.cu").write_text(f"""
    #include <cstdint>
    __global__ void copy(const volatile uint8_t* x, uint8_t* y, int64_t n) {{
      for (int64_t i = 0; i < n; ++i) y[i] = x[i];
      if (n) y[0] += 0 * x[{offset}];
    }}""")
    launch = "copy<<<1, 1>>>(array, buffer, numel)"
    copy = cuda_kernel(tmp_path / "k.cu", "pack/row_major", launch, device="cpu")
    (result,) = check(copy, only="memory").results
    assert (result.failure and result.failure.cause.text) == (
        where and f"it reads {where} of its input array"
    )


@pytest.fixture
def default_mode_afterwards():
    yield
    torch.set_flush_denormal(False)
    ctypes.CDLL(None).fesetround(0)


@pytest.mark.usefixtures("default_mode_afterwards")
def test_a_kernel_that_leaves_flush_to_zero_on_changes_nothing_else():
    def flushes(x):
        torch.set_flush_denormal(True)
        return (x * 1).bfloat16()

    keywords = {"dtypes": "float32", "only": "tiny"}
    assert check(flushes, "cast/bf16", **keywords).results[0].pin == "flushed-inputs"
    assert check(lambda x: (x * 1).bfloat16(), "cast/bf16", **keywords).passed
    tiny = torch.full((4,), 2.0**-130)
    assert tiny.mul(1).view(torch.int32).all()
    flushed = flushes(tiny)
    with pytest.raises(AssertionError, match="flushed"):
        assert_matches("cast/bf16", tiny, flushed)
    assert not tiny.mul(1).view(torch.int32).any(), "the caller's own mode is kept"


@pytest.mark.usefixtures("default_mode_afterwards")
def test_a_kernel_that_leaves_another_rounding_mode_on_fails():
    def rounds_down(x):
        ctypes.CDLL(None).fesetround(
            0x400 if "x86" in __import__("platform").machine() else 1 << 23
        )
        return x.astype(np.float32).view(np.uint32).__rshift__(16).astype(np.uint16)

    verdict = check(rounds_down, "cast/bf16", dtypes="float32", only="values", framework="numpy")
    assert verdict.results[0].pin == "rounding=toward_zero"
    assert ctypes.CDLL(None).fegetround() == 0


@pytest.mark.slow
def test_a_mode_that_is_set_on_import_or_in_threads_stays_with_its_own_kernel(
    call, tmp_path, monkeypatch
):
    source = """import torch
from bitparity.conformance import implements
torch.set_num_threads(2)
{}
@implements("cast/bf16", dtypes="float32")
def {}(x): return (x.repeat(8, 1) * 1)[-len(x):].bfloat16()
"""
    (tmp_path / "fast_math.py").write_text(source.format("torch.set_flush_denormal(True)", "a"))
    (tmp_path / "neighbour.py").write_text(source.format("", "b"))
    call("check", "fast_math.py", "neighbour.py", "-k", "tiny")
    assert by_kernel(tmp_path / "bitparity-report") == {"a": "fail", "b": "pass"}


def raising(error, when):
    def kernel(x):
        if when(x):
            raise error
        return parts.Mx()(x)

    return kernel


def changed(change):
    def kernel(x):
        codes, scales = parts.Mx()(x)
        change(x, codes, scales)
        return codes, scales

    return kernel


def has_nan(x):
    return x.isnan().any()


def is_half(x):
    return x.dtype == torch.float16


def last_tile(x):
    return slice(len(x) // 128 * 128, None)


# The check, a fault that is known, and another that must not hide behind it.
KNOWN_AND_NEW = {
    "another exception": ("nonfinite", raising(ValueError, has_nan), raising(KeyError, has_nan)),
    "more values": (
        "nonfinite",
        raising(ValueError, has_nan),
        raising(ValueError, lambda x: not x.isfinite().all()),
    ),
    "another dtype": (
        "tiny",
        raising(TypeError, is_half),
        raising(TypeError, lambda x: x.dtype != torch.float32),
    ),
    "zeros beside an error": (
        "tiny",
        raising(TypeError, is_half),
        lambda x: tuple(out * (x.itemsize > 2) for out in raising(TypeError, is_half)(x)),
    ),
    "zeros beside a changed input": (
        "tiny",
        changed(lambda x, codes, scales: x.fill_(1)),
        changed(lambda x, codes, scales: (x.fill_(1), codes.zero_())),
    ),
    "the same place": (
        "shapes",
        changed(lambda x, codes, scales: codes[last_tile(x)].bitwise_xor_(0x11)),
        changed(lambda x, codes, scales: codes[last_tile(x)].bitwise_xor_(0x33)),
    ),
    "the same kind of value": (
        "nonfinite",
        changed(lambda x, codes, scales: scales.masked_fill_(scales == 255, 254)),
        changed(lambda x, codes, scales: scales.masked_fill_(scales == 255, 0)),
    ),
}


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("kind", KNOWN_AND_NEW)
def test_a_known_failure_covers_only_what_it_pinned(tmp_path, kind):
    name, known, new = KNOWN_AND_NEW[kind]

    def status(kernel, pin):
        entry = f'contract="*"\nkernel="*"\ncheck="*"\npin="{pin}"\nreason="old"'
        (tmp_path / "known.toml").write_text(f"version = 1\n[[known]]\n{entry}")
        return (
            check(kernel, FP4, only=name, known_failures=tmp_path / "known.toml").results[0].status
        )

    pin = check(known, FP4, only=name).results[0].pin
    assert status(known, pin) == "xfail"
    assert status(new, pin) in ("fail", "error")
    if pin.startswith(("error#", "input-modified#")):
        cause_alone = pin.partition("#")[0]
        assert status(known, cause_alone) == "xfail"
        assert status(new, cause_alone) in ("fail", "error")


def record_of(kernel, **keywords):
    environment = Environment(started="", target="cpu", profile="quick", seed=0)
    only = ["shapes", "strides", "repeat"]
    results = check(kernel, E5M2, name="k", only=only, **BF16 | keywords).results
    return Record.model_validate_json(
        Record(environment=environment, results=results).model_dump_json(by_alias=True)
    )


@pytest.mark.parametrize(
    ("was", "now", "words"),
    [
        ({}, {"contiguous": True}, "contiguous=True"),
        ({"alignment": 16}, {"alignment": 256}, "alignment=256"),
        ({"multiple_of": 8}, {"multiple_of": (128, 8)}, "multiple_of=[128, 8]"),
        ({}, {"max_shape": 1024}, "max_shape"),
        ({"shapes": [(3, 4096)]}, {}, "no shapes"),
        ({}, {"deterministic": False}, "deterministic=False"),
        ({}, {"batch_invariant": False}, "batch_invariant=False"),
    ],
)
def test_diff_reports_a_narrower_declaration(was, now, words):
    wide, narrow = record_of(cast, **was), record_of(cast, **now)
    assert diff_records(wide, narrow).regressed
    assert words in str(diff_records(wide, narrow))
    assert not diff_records(wide, narrow, allow_untested=True).regressed
    assert not diff_records(wide, wide).regressed


def test_diff_reports_more_refusals():
    few = record_of(lambda x: cast(x) if x.numel() else [][0])
    many = record_of(lambda x: cast(x) if x.shape[-1] == 256 else [][0])
    assert "it was not judged in shapes [1, 1]" in str(diff_records(few, many))
    assert not diff_records(many, few).regressed
    for result in (*few.results, *many.results):
        result.shapes, result.largest = [], {}
    assert "it refuses more inputs" in str(diff_records(few, many))
