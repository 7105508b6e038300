"""Kernels that are wrong only at the sizes of production."""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from bitparity import reference as ref
from bitparity.conformance import check
from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.checks import sizes
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.engine.run import run_check
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.policy import LiveCheck, Policy
from zoo import parts

FP4, E5M2 = "quantize/mxfp4.floor", "cast/e5m2"
BF16 = {"dtypes": "bfloat16"}
RIGHT = parts.Mx()


def cast(x):
    return x.to(torch.float8_e5m2)


def first_wrong_shape(function, contract, **keywords):
    """Of the `sizes` check, which this stops there, without a diagnosis."""

    class Stopping(Examination):
        def count(self, observation):
            if observation.mismatches:
                raise StopIteration(self.contract.signature.shape_of(observation.case.inputs))

    try:
        sizes.sizes(Stopping(make_kernel(function, contract, **keywords), Settings()))
    except StopIteration as stopped:
        return stopped.value
    return None


def with_codes(change):
    def quantize(x):
        codes, scales = RIGHT(x)
        change(x, codes)
        return codes, scales

    return quantize


def on_the_fast_path(wrong, when):
    return lambda x: (wrong if when(*x.shape) else RIGHT)(x)


TIES_UP = parts.Mx(encode=lambda v: parts.e2m1(v, "up"))
WRONG_WHEN_LARGE = {
    "rows past 65,535": with_codes(lambda x, codes: codes[65535:].zero_()),
    "a capped grid": with_codes(lambda x, codes: codes.view(-1)[1 << 21 :].zero_()),
    "widths that 512 divides": with_codes(lambda x, c: c.mul_(x.shape[1] % 512 > 0)),
    "columns past 16384": with_codes(lambda x, codes: codes[:, 8192:].zero_()),
    "one element of millions": with_codes(lambda x, c: c[777:778, 1500:1501].bitwise_xor_(1)),
    "ties in one row": on_the_fast_path(TIES_UP, lambda rows, cols: (rows, cols) == (1, 7168)),
    "ties in a large batch": on_the_fast_path(TIES_UP, lambda rows, cols: rows * cols > 1 << 22),
    "NaN in one row": on_the_fast_path(
        lambda x: RIGHT(x.nan_to_num(0, torch.inf, -torch.inf)), lambda *shape: shape == (1, 4096)
    ),
    "-0 in a tall input": on_the_fast_path(lambda x: RIGHT(x + 0), lambda rows, _: rows > 65535),
}


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("fault", WRONG_WHEN_LARGE)
def test_a_quantiser_that_is_wrong_only_at_production_sizes_fails(fault):
    assert first_wrong_shape(WRONG_WHEN_LARGE[fault], FP4, **BF16)


@pytest.mark.slow
def test_such_a_fault_fails_the_default_check_and_is_placed():
    verdict = check(WRONG_WHEN_LARGE["columns past 16384"], FP4, **BF16)
    (failed,) = (result for result in verdict.results if result.failed)
    assert (failed.check, failed.failure.index[1] >= 16384) == ("sizes", True)


def test_the_verdict_states_the_largest_sizes():
    verdict = check(cast, E5M2, only="sizes", **BF16)
    assert verdict.passed
    assert "Largest sizes tried: rows 65,537, cols 16,385, elements 4,259,840." in str(verdict)


@pytest.mark.parametrize(
    ("recipe", "seen"),
    [("fp8_row.vllm", np.s_[:, :16384]), ("fp8_tensor.vllm", np.s_[:65535])],
    ids=["the end of a row", "the last rows"],
)
def test_an_amax_that_skips_part_of_a_large_input_fails(recipe, seen):
    def quantize(x, part):
        amax = np.fmax.reduce(np.abs(x[part]), None if "tensor" in recipe else 1, keepdims=True)
        q = ref.quantize(np.where(np.abs(x) > amax, amax, x), recipe)
        return q.codes, q.scales

    keywords = {"framework": "numpy", "dtypes": "float32", "skip": "nonfinite"}
    shape = first_wrong_shape(lambda x: quantize(x, seen), f"quantize/{recipe}", **keywords)
    assert shape in ((1, 16385), (65537, 32))


def test_a_column_sum_that_loses_its_last_row_of_65537_fails():
    def cast_and_sum(dy, scale, amax):
        return dy[:65536].double().sum(0).to(dy.dtype)

    keywords = {"outputs": "dbias", "max_shape": 512, **BF16}
    assert first_wrong_shape(cast_and_sum, "fused/cast_transpose_dbias", **keywords) == (65537, 32)


def product(a, b, a_scale, b_scale):
    return (a.float() @ b.float().T * (a_scale * b_scale)).bfloat16()


def with_product(change):
    def gemm(*arguments):
        d = product(*arguments)
        change(d)
        return d

    return gemm


WRONG_PRODUCTS = {
    "K past 8192": lambda a, b, *scales: product(a[:, :8192], b[:, :8192], *scales),
    "M and N past 2048": with_product(lambda d: d[2048:, 2048:].zero_()),
    "one output": with_product(lambda d: d[1234:1235, 2001:2002].add_(1)),
    "a wide single row": with_product(lambda d: d.mul_(d.shape != (1, 4096))),
}


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("fault", WRONG_PRODUCTS)
def test_a_gemm_that_is_wrong_only_at_production_sizes_fails(fault):
    assert first_wrong_shape(WRONG_PRODUCTS[fault], "gemm/fp8", out_dtype="bfloat16")


def test_every_output_of_a_declared_product_is_judged():
    contract = get_contract("gemm/fp8", {"out_dtype": "bfloat16"})
    inputs = contract.ordinary((2048, 2048, 1024), np.dtype(np.float32))
    d = correct_outputs(contract, inputs)["d"]
    places = np.random.default_rng(0).integers(0, 2048, (200, 2))
    d[tuple(places.T)] = np.nan
    (verdict,) = judge(contract, inputs, {"d": d})
    assert verdict.elements == d.size
    assert sorted(np.argwhere(verdict.wrong).tolist()) == sorted(places.tolist())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("quantize/nvfp4.te", {"tensor_scale": "computed", "experts": True}),
        ("quantize/fp8_128x128.te", {}),
        ("quantize/int4.ft", {}),
        ("dequantize/fp8_128x128.te", {}),
        ("fused/cast_transpose", {}),
        ("fused/layernorm", {}),
        ("fused/layernorm_backward", {}),
        ("fused/cast_transpose_dbias", {}),
        ("pack/gguf.q4_1", {}),
    ],
)
def test_judging_distinct_rows_gives_the_verdict_of_judging_all(monkeypatch, name, options):
    claim = make_kernel(lambda: None, name, **options)
    contract, plan = claim.contract, next(Examination(claim, Settings()).plans())
    for case in shapes_for(contract, plan).large_cases(
        (*[2] * contract.signature.experts, 2048, 256)
    ):
        answer = correct_outputs(contract, case.inputs)
        for array in answer.values():
            array.reshape(-1).view(np.uint8)[array.nbytes * 2 // 3] ^= 0x10
        quick = judge(contract, case.inputs, answer)
        with monkeypatch.context() as patch:
            patch.setattr("bitparity.conformance.judging.judge._compare_distinct", lambda *_: [])
            whole = judge(contract, case.inputs, answer)
        assert any(each.mismatches for each in whole) or not case.is_ordinary
        for first, second in zip(quick, whole, strict=True):
            assert np.array_equal(first.wrong, second.wrong), case.label
            assert np.array_equal(first.expected, second.expected), case.label


def refusing(takes):
    return lambda x: cast(x) if takes(*x.shape) else [][0]


@pytest.mark.parametrize(
    ("takes", "declared"),
    [
        (lambda rows, cols: cols % 8 == 0, {"multiple_of": (1, 8)}),
        (lambda rows, cols: rows % 4 == cols % 16 == 0, {"multiple_of": (4, 16)}),
        (lambda rows, cols: cols <= 8192, {"max_shape": (None, 8192)}),
    ],
)
def test_refusing_a_production_shape_is_an_error_with_a_way_out(takes, declared):
    (result,) = check(refusing(takes), E5M2, only="sizes", **BF16).results
    ((name, value),) = declared.items()
    assert result.status == "error"
    assert f"declare {name}={value}" in result.reason
    verdict = check(refusing(takes), E5M2, only="sizes", **BF16, **declared)
    assert verdict.passed
    assert ("cols past 8,192" in str(verdict)) == (name == "max_shape")


def test_raising_on_a_declared_shape_is_an_error():
    only_256_wide = refusing(lambda rows, cols: cols == 256)
    keywords = {"only": "shapes", "multiple_of": (1, 2), **BF16}
    assert check(only_256_wide, E5M2, **keywords).results[0].status == "unsupported"
    (result,) = check(only_256_wide, E5M2, shapes=[(64, 7168)], **keywords).results
    assert result.status == "error"
    assert "It raises on shape [64, 7168]: IndexError" in result.reason


def test_raising_on_a_real_tensor_is_an_error(tmp_path):
    fussy = refusing(lambda rows, cols: cols % 512)
    save_file({"w": torch.randn(8, 4096)}, tmp_path / "w.safetensors")
    live, model = LiveCheck(fussy, E5M2), torch.nn.Sequential(torch.nn.Linear(1024, 512))
    with Policy().applied(model, watchers=[live]):
        model(torch.randn(32, 1024))
    for verdict in (check(fussy, E5M2, only="tensors", tensors=tmp_path), live.verdict):
        assert [result.status for result in verdict.results] == ["error"]


@pytest.mark.parametrize(
    ("seconds", "is_slow"),
    [
        (lambda size, is_new: size * 1e-5, True),
        (lambda size, is_new: 3 + size * 1e-8, False),
        (lambda size, is_new: 20 * is_new + size * 1e-8, False),
    ],
    ids=["an interpreter", "a long latency", "a build for each shape"],
)
def test_only_a_slow_kernel_is_spared_the_largest_sizes(monkeypatch, seconds, is_slow):
    clock, seen = [0.0], set()
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def copy(array):
        clock[0] += seconds(array.numel(), array.shape not in seen)
        seen.add(array.shape)
        return array.clone()

    verdict = check(copy, "pack/row_major", only="sizes")
    assert verdict.passed
    assert ((1040, 4096) not in seen) == is_slow
    assert ("[1040, 4096]" in str(verdict).partition("it is too slow:")[2]) == is_slow


def test_on_the_host_each_of_our_kernels_has_its_turn():
    claim = make_kernel(cast, E5M2, max_shape=(8, 512), **BF16)
    statuses = [
        run_check(replace(claim, takes_turns=True), "sizes", Settings(seed=seed)).result.status
        for seed in range(32)
    ]
    assert (statuses.count("pass"), statuses.count("skip")) == (1, 31)


def test_a_shape_that_cannot_fit_in_memory_is_refused_at_once(monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 2**16)
    with pytest.raises(ref.InputError, match=r"8\.0 GiB to judge, and this machine has 4\.0 GiB"):
        check(cast, E5M2, shapes=[(2**14, 2**14)])
