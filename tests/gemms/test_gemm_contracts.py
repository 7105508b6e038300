"""The GEMM contracts' options, arguments and refusals, and the plain kernel under them."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from bitparity import reference as ref
from bitparity.conformance import assert_matches, check
from bitparity.conformance.adapters.in_tree import in_tree_kernel
from bitparity.conformance.adapters.in_tree.gemms import THOROUGH_CLAIMS
from bitparity.conformance.core.plan import Plan
from bitparity.conformance.core.settings import PROFILES, Settings
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.engine.run import run_check
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.ops.gemm.sums import summation
from bitparity.device.ops import plain_gemm
from bitparity.device.runtime.targets import get_target
from bitparity.reference.layouts.table import LAYOUTS

FLOAT16 = np.dtype(np.float16)
WEIGHTS = [
    {},
    {"layout": "ft.sm80.int8", "bias": True, "activation": "silu"},
    {"layout": "marlin.int4", "group": 128, "scale_layout": "marlin.scales"},
    {"layout": "gptq.int4", "group": 32, "zero_points": True, "zero_layout": "gptq.int4.zeros_v1"},
    {"layout": "nibbles", "zero_points": "float", "scale_applied": "accumulator"},
    {"experts": True, "bias": True},
    {"layout": "column_major", "group": 32, "experts": "contiguous"},
]


def short(claim):
    return get_contract(*claim).id.replace("accumulation-float32.in_order+", "")


@pytest.mark.parametrize(
    "claim", [*THOROUGH_CLAIMS, *(("gemm/weight_only", each) for each in WEIGHTS)], ids=short
)
def test_a_recorded_call_is_read_back_and_each_output_is_judged(claim):
    contract = get_contract(*claim)
    sizes = [-(-40 // multiple) * multiple for multiple in contract.multiples]
    inputs = contract.ordinary((*[3] * contract.signature.experts, *sizes), FLOAT16)
    given = contract.signature.arguments(inputs)
    read = contract.signature.inputs_from(given)
    if contract.options.experts == "contiguous":
        # The padding is not passed, and so does not come back.
        assert all(map(np.array_equal, contract.signature.arguments(read), given))
    else:
        assert all(np.array_equal(read[name], inputs[name]) for name in inputs)
    answer = correct_outputs(contract, inputs)
    assert set(answer) == set(contract.signature.output_names)
    assert not any(each.mismatches for each in judge(contract, read, answer))
    for name, right in answer.items():
        assert judge(contract, read, {name: np.zeros_like(right)})[0].mismatches, name


PLAIN = {"accumulation": "float32.in_order", "scale_order": "product"}
FURTHER_CLAIMS = [
    ("gemm/fp8", PLAIN | {"a_format": "bf16", "form": "NT", "experts": True}),
    ("gemm/fp8", PLAIN | {"a_format": "bf16", "form": "NN", "experts": "contiguous"}),
    ("gemm/block_scaled", PLAIN | {"recipe": "fp8_tensor", "experts": "contiguous"}),
]


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize("claim", THOROUGH_CLAIMS + FURTHER_CLAIMS, ids=short)
def test_the_plain_kernel_gives_its_model_under_every_option(claim):
    kernel = in_tree_kernel(*claim, get_target(), None)
    verdict = check(kernel.function, claim[0], only="shapes", device=kernel.device, **claim[1])
    assert [result.status for result in verdict.results] == ["pass"], str(verdict)


@pytest.mark.parametrize(
    "claim", [("gemm/int8", {}), ("gemm/fp8", {}), ("gemm/block_scaled", {"recipe": "nvfp4"})]
)
def test_every_fixed_input_is_one_that_its_formats_hold(claim):
    contract = get_contract(*claim)
    for name in contract.value_checks:
        for case in contract.cases(name, Plan(PROFILES["quick"], FLOAT16)):
            read = contract.signature.inputs_from(contract.signature.arguments(case.inputs))
            for port, values in case.inputs.items():
                np.testing.assert_array_equal(read[port], values, f"{port} of {case.label}")


def test_fastertransformers_own_quantiser_feeds_the_contract():
    random = np.random.default_rng(0)
    x = random.normal(size=(3, 128)).astype(np.float16)
    q = ref.quantize(random.normal(size=(128, 64)).astype(np.float16), "int4.ft")
    weight = ref.pack(q.codes, "ft.sm80.int4").view(np.int8).reshape(128, 32)
    scales, bias = q.scales.astype(np.float16).ravel(), x[0, :64]
    z = x.astype(np.float32) @ (q.codes * scales).astype(np.float32) + bias
    y = torch.nn.functional.gelu(torch.tensor(z), approximate="tanh").half()
    assert_matches("gemm/weight_only", (x, weight, scales, bias), y, bias=True, activation="gelu")
    with pytest.raises(AssertionError, match='declare activation="gelu"'):
        assert_matches(
            "gemm/weight_only", (x, weight, scales, bias), y, bias=True, activation="silu"
        )


def test_a_zero_point_that_is_off_by_one_is_named():
    options = {"layout": "gptq.int4", "group": 32, "zero_points": True}
    contract = get_contract("gemm/weight_only", options)
    inputs = contract.ordinary((8, 16, 64), FLOAT16)
    y = correct_outputs(contract, inputs | {"zero_points": inputs["zero_points"] + 1})
    with pytest.raises(AssertionError, match=r"every zero point is off by \+1"):
        assert_matches("gemm/weight_only", contract.signature.arguments(inputs), y, **options)


def test_interleaved_scales_that_are_read_row_by_row_are_named():
    options = {"recipe": "mxfp4", "scale_layout": "scale_128x4"}
    contract = get_contract("gemm/block_scaled", options)
    a, b, *scales = given = contract.signature.arguments(
        contract.ordinary((128, 128, 128), FLOAT16)
    )
    d = plain_gemm.block_scaled_gemm(
        *(torch.tensor(x.view(np.uint8)) for x in (a, b, *scales)), "mxfp4.floor"
    )
    with pytest.raises(AssertionError, match='declare scale_layout="row_major"'):
        assert_matches("gemm/block_scaled", given, d, **options)


@pytest.mark.parametrize("layout", ["row_major", "scale_128x4"])
def test_contiguous_experts_end_where_their_offsets_say(layout):
    options = {"recipe": "mxfp8", "experts": "contiguous", "scale_layout": layout}

    def decoded(codes, scales):
        shape = (*codes.shape[:-1], codes.shape[-1] // 32)
        scales = ref.unpack(scales, layout, shape).astype(np.float32)
        return codes.astype(np.float32) * scales.repeat(32, axis=-1)

    def grouped(a, b, a_scale, b_scale, offsets, first_only=False):
        weights, a_scale, parts = decoded(b, b_scale), a_scale.ravel(), [np.zeros((0, b.shape[1]))]
        for expert, rows in enumerate(np.split(a, offsets)[:-1]):
            parts.append(decoded(rows, a_scale) @ weights[0 if first_only else expert].T)
            used = ref.layout(layout).buffer_shape((len(rows), a.shape[1] // 32))
            a_scale = a_scale[np.prod(used) :]
        return np.concatenate(parts).astype(np.float32)

    verdict = check(grouped, "gemm/block_scaled", framework="numpy", only="shapes", **options)
    assert [result.status for result in verdict.results] == ["pass"], str(verdict)
    contract = get_contract("gemm/block_scaled", options)
    given = contract.signature.arguments(contract.ordinary((3, 10, 16, 64), FLOAT16))
    assert given[-1].tolist() == [7, 7, 17]
    assert_matches("gemm/block_scaled", given, grouped(*given), **options)
    with pytest.raises(AssertionError, match="160 of 272 elements of d differ"):
        assert_matches("gemm/block_scaled", given, grouped(*given, first_only=True), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"bias": True, "activation": "gelu", "out_dtype": "e4m3fn"},
        {"a_format": "bf16", "form": "NT", "gradient": True, "bias": True},
    ],
)
def test_a_fault_in_every_output_is_diagnosed_without_an_error(options):
    contract = get_contract("gemm/fp8", options)

    def loses_the_last_column(*arguments):
        outputs = {
            n: np.array(x)
            for n, x in correct_outputs(contract, contract.signature.inputs_from(arguments)).items()
        }
        for array in outputs.values():
            np.atleast_1d(array)[..., -1:] = 0
        return outputs

    verdict = check(loses_the_last_column, "gemm/fp8", framework="numpy", only="shapes", **options)
    assert [result.status for result in verdict.results] == ["fail"]
    assert all(output.mismatches for output in verdict.results[0].outputs)


def test_the_operands_show_m_n_and_k_however_they_are_stored():
    weights = [
        {"layout": each.name}
        for each in LAYOUTS.values()
        if each.role == "weights" or each.name in ("row_major", "column_major", "nibbles")
    ]
    for claim in [*THOROUGH_CLAIMS, *(("gemm/weight_only", each) for each in weights)]:
        contract = get_contract(*claim)
        signature = contract.signature
        if contract.options.experts == "contiguous":
            continue
        shape = tuple((2 + n) * multiple for n, multiple in enumerate(signature.dims.values()))
        arguments = signature.arguments(contract.ordinary(shape, FLOAT16))
        for port, argument in zip(signature.inputs[:2], arguments, strict=False):
            wanted = {dim: signature.sizes(shape)[dim] for dim in port.dims}
            may_be_padded = port.name == "weight" and port.layout.pads
            assert port.sizes_in(argument) in [wanted, {} if may_be_padded else wanted], claim


def test_a_contract_with_a_model_of_its_own_hashes():
    first, second = (get_contract("gemm/fp8", {"accumulation": {"products": 8}}) for _ in "ab")
    assert len({first, second}) == 1


def test_a_kernel_declares_its_sizes_as_m_n_k():
    kernel = make_kernel(print, "gemm/fp8", multiple_of=(4, 96, 32), shapes=[(1, 28672, 8192)])
    assert kernel.contract.multiples == (4, 96, 32)
    with pytest.raises(ref.InputError, match=r"give a list of \(M, N, K\)"):
        make_kernel(print, "gemm/fp8", shapes=[(16, 16)])


@pytest.mark.parametrize(
    ("contract", "options", "message"),
    [
        ("weight_only", {"activation": "geglu"}, "a gated activation takes two products"),
        ("weight_only", {"layout": "scale_128x4"}, "holds scales, not weights"),
        ("weight_only", {"scale_layout": "scale_128x4"}, "as it is"),
        ("block_scaled", {"code_layout": "scale_128x4"}, "unknown code_layout"),
        ("weight_only", {"group": 100}, "a multiple of 16"),
        ("weight_only", {"group": 64, "scale_applied": "output"}, "one scale per column"),
        ("fp8", {"form": "TT"}, "use TN, NN or NT"),
        ("fp8", {"b_format": "bf16"}, "only FP8 formats mix"),
        ("fp8", {"out_dtype": "e4m3fn", "accumulate": True}, "nothing can be added"),
        ("fp8", {"out_dtype": "e2m1"}, "unknown out_dtype"),
        ("fp8", {"gradient": True, "activation": "silu"}, "only GELU's derivative"),
        ("fp8", {"promote_every": 128}, "declare the accumulation too"),
        ("fp8", {"accumulation": "hopper.wgmma", "promote_every": 48}, "a multiple of 32"),
        ("fp8", {"accumulation": "ampere.mma_sync"}, "not fp8"),
        ("fp8", {"accumulation": {"bits": 3}}, "unknown field 'bits'"),
        ("int8", {"out_dtype": "int32", "bias": True}, "no scales or epilogue"),
        ("block_scaled", {"recipe": "q4_0.gguf"}, "floats of up to 8 bits"),
        ("block_scaled", {"recipe": "mxfp4", "b_recipe": "nvfp4"}, "scale K alike"),
        ("block_scaled", {"accumulation": "hopper.wgmma", "promote_every": 256}, "a divisor"),
    ],
)
def test_options_that_mean_nothing_are_refused(contract, options, message):
    with pytest.raises(ref.InputError, match=message):
        get_contract(f"gemm/{contract}", options)


X, CODES = np.ones((2, 64), np.float16), np.ones((2, 64), ml_dtypes.float8_e4m3fn)
WEIGHT = np.ones((64, 32), np.int8)


@pytest.mark.parametrize(
    ("contract", "inputs", "message"),
    [
        ("weight_only", (X[None], WEIGHT, X[0]), r"x has shape \[1, 2, 64\]"),
        ("weight_only", (X, WEIGHT[:32], X[0]), "weight has 1024 elements"),
        ("weight_only", (X, WEIGHT, X[0].astype(np.float32)), "scales has dtype float32"),
        ("fp8", (CODES, CODES[:, :32], 1.0, 1.0), r"b has shape \[2, 32\]"),
        ("fp8", (CODES[0], CODES, 1.0, 1.0), r"a has shape \[64\]"),
        ("fp8", (CODES, X, 1.0, 1.0), "b has dtype float16"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(contract, inputs, message):
    with pytest.raises(ref.InputError, match=message):
        assert_matches(f"gemm/{contract}", inputs, X)


FP8, SCALE = torch.ones(16, 32).to(torch.float8_e4m3fn), torch.ones(())


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((FP8, FP8[:, :16], SCALE, SCALE), {}, "K = 32 and b has K = 16"),
        ((FP8[:, :0], FP8[:, :0], SCALE, SCALE), {}, "K is 0"),
        ((FP8[:, :24], FP8[:, :24], SCALE, SCALE), {}, "multiple of 16"),
        ((FP8[None], FP8, SCALE, SCALE), {}, "give a matrix"),
        ((FP8, FP8), {}, "b_scale is missing"),
        ((FP8, FP8.half(), SCALE, SCALE), {}, "only FP8 formats mix"),
        ((FP8, FP8, torch.ones(3), SCALE), {}, "a_scale has 3 elements"),
        ((FP8, FP8, SCALE, SCALE), {"form": "TT"}, "unknown form"),
        ((FP8, FP8, SCALE, SCALE), {"bias": torch.ones(15)}, r"give torch.float32 \[16\]"),
        ((FP8, FP8, SCALE, SCALE), {"out_dtype": FP8.dtype}, "pass d_scale"),
        ((FP8, FP8, SCALE, SCALE), {"gradient": True, "activation": "gelu"}, "pre_activation"),
    ],
)
def test_the_launcher_refuses_what_it_cannot_multiply(arguments, keywords, message):
    with pytest.raises(ref.InputError, match=message):
        plain_gemm.gemm(*arguments, **keywords)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("claim", THOROUGH_CLAIMS, ids=short)
def test_the_plain_kernel_passes_as_it_is_judged_on_a_gpu(claim, monkeypatch):
    """There, the model of any sum that is not declared is sought, as that of a bias gradient."""
    monkeypatch.setattr(summation, "generation_of", lambda device: "hopper")
    kernel = in_tree_kernel(*claim, get_target("host"), None)
    on_gpu = replace(kernel, contract=kernel.contract.specialize("cuda:0", kernel.declared))
    for name in ("boundaries", "shapes") if "gradient" in claim[1] else ("tiny",):
        assert run_check(on_gpu, name, Settings()).result.status == "pass"
