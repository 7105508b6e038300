import inspect
import json

import ml_dtypes
import numpy as np
import pytest

from bitparity.conformance import assert_matches, check, implements
from bitparity.conformance.adapters.raw_cuda import _sizes
from bitparity.conformance.core.plan import narrow
from bitparity.conformance.core.ports import INT32, Axis, Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.inputs.shrinking import shrink
from bitparity.conformance.judging.judge import correct_outputs
from bitparity.conformance.ops.catalogue import contract_names, get_contract
from bitparity.reference import InputError
from bitparity.reference.base.arrays import FLOAT_DTYPES

PAGED = Signature(
    dims={"tokens": 1, "pages": 1, "slots": 1, "depth": 8},
    inputs=(
        Port("q", ("tokens", "depth")),
        Port("cache", ("pages", 4, "depth")),
        Port("table", ("tokens", "slots"), INT32, indexes=Axis("pages")),
        Port("used", ("tokens",), INT32, counts="slots"),
    ),
    outputs=(Port("out", ("tokens", "depth")),),
)


def paged_inputs():
    generator = np.random.default_rng(0)
    table = generator.integers(0, 16, (16, 6)).astype(np.int32)
    table[:, -1] = -1
    return {
        "q": generator.standard_normal((16, 32), np.float32),
        "cache": generator.standard_normal((16, 4, 32), np.float32),
        "table": table,
        "used": np.full(16, 5, np.int32),
    }


def test_cutting_one_dimension_leaves_another_of_the_same_size_whole():
    cut = PAGED.cropped(paged_inputs(), 0, slice(2))
    assert [each.shape for each in cut.values()] == [(2, 32), (16, 4, 32), (2, 6), (2,)]


def test_an_index_follows_what_it_pointed_at():
    whole = paged_inputs()
    cut = PAGED.cropped(whole, 1, slice(4, 9))
    kept = (whole["table"] >= 4) & (whole["table"] < 9)
    assert np.array_equal(cut["cache"][cut["table"][kept]], whole["cache"][whole["table"][kept]])
    assert np.array_equal(cut["table"] < 0, whole["table"] < 0)
    assert cut["table"].max() < 5


def test_every_input_that_shrinking_tries_is_valid():
    def still_fails(inputs):
        _, pages, slots, depth = PAGED.shape_of(PAGED.inputs_from(PAGED.arguments(inputs)))
        assert inputs["table"].max() < pages
        assert inputs["used"].max() <= slots
        assert depth % 16 == 0
        return pages >= 3

    assert PAGED.shape_of(shrink(PAGED, paged_inputs(), (16,), still_fails)) == (1, 3, 1, 16)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("cache", lambda a: a[..., :8], r"cache has shape \[16, 4, 8\], not \[16, 4, 32\]"),
        ("used", lambda a: a[:3], r"used has shape \[3\], not \[16\]"),
        ("table", lambda a: a + 0.5, "table has dtype float64, not int32"),
        ("q", lambda a: a.astype(np.int8), "q has dtype int8"),
    ],
)
def test_arguments_must_agree(name, change, message):
    inputs = paged_inputs()
    with pytest.raises(WrongSignature, match=message):
        PAGED.inputs_from(list((inputs | {name: change(inputs[name])}).values()))


def test_an_unknown_option_lists_the_contracts_own_and_the_nearest():
    with pytest.raises(
        InputError, match=r"mean 'rounding'\? Its options are: rounding, overflow\."
    ):
        check(lambda x: x, "cast/e4m3fn", roundng="up")


@pytest.mark.parametrize("function", [check, implements, assert_matches])
def test_each_keyword_is_in_the_signature_and_the_docstring(function):
    parameters = inspect.signature(function).parameters.values()
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert keywords >= ({"device"} if function is assert_matches else {"device", "multiple_of"})
    assert [name for name in keywords if name not in function.__doc__] == []


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("quantize/mxfp4.floor", "dequantize/mxfp4.floor", "cast/e5m2")),
        *((name, {}) for name in ("pack/scale_128x4", "unpack/gptq.int3", "checkpoint/gptq")),
        *((name, {}) for name in ("dequantize/gguf.q4_0", "unpack/gguf.q4_1", "scale/delayed.te")),
        *((f"fused/{name}", {}) for name in ("silu_mul_quantize", "layernorm", "transpose")),
        ("quantize/nvfp4.trtllm", {"experts": True, "scale_layout": "scale_128x4"}),
        *((f"unpack/{name}", {"experts": True}) for name in ("nibbles", "gguf.q8_0")),
        ("gemm/fp8", {"form": "NT", "bias": True}),
        ("gemm/weight_only", {"group": 64}),
        ("gemm/block_scaled", {"recipe": "mxfp4.floor", "experts": True}),
        ("gemm/block_scaled", {"experts": "contiguous"}),
    ],
)
def test_a_launch_line_gets_the_problems_sizes_from_packed_arguments(name, options):
    contract = get_contract(name, options)
    signature = contract.signature
    shape = tuple(n * each for n, each in zip((3, 5, 7, 9), signature.dims.values(), strict=False))
    inputs = contract.ordinary(shape, np.dtype(np.float16))
    arguments = (*signature.arguments(inputs), *correct_outputs(contract, inputs).values())
    sizes = _sizes(zip((*signature.inputs, *signature.outputs), arguments, strict=True), False)
    wanted = signature.sizes(shape)
    if options.get("experts") == "contiguous":
        wanted["M"] = (len(arguments[0]),)
    assert sizes == wanted


def test_every_contract_reads_its_own_arguments_back():
    for contract in map(get_contract, contract_names()):
        signature = contract.signature
        inputs = contract.ordinary(tuple(signature.dims.values()), np.dtype(signature.dtypes[0]))
        read = signature.inputs_from(signature.arguments(inputs))
        for name, array in inputs.items():
            assert read[name].dtype == array.dtype, (contract.name, name)
            assert read[name].tobytes() == array.tobytes(), (contract.name, name)


def match_with(name, options, argument, change):
    """`assert_matches` on a right call, with one argument in another form."""
    contract = get_contract(name, options)
    inputs = contract.ordinary((*[2] * contract.signature.experts, 8, 128), np.dtype(np.float32))
    given = contract.signature.by_name(contract.signature.arguments(inputs))
    given[argument] = change(given[argument])
    assert_matches(name, tuple(given.values()), correct_outputs(contract, inputs), **options)


@pytest.mark.parametrize(
    ("name", "argument", "change"),
    [
        ("pack/row_major", "array", lambda a: a.view(ml_dtypes.float8_e4m3fn)),
        ("pack/scale_128x4", "array", lambda a: a.view(ml_dtypes.float8_e8m0fnu)),
        ("pack/deepgemm.mn_major", "array", lambda a: a.view(np.int32)),
        ("scale/delayed.te", "amax_history", lambda a: a.astype(np.float64)),
        ("scale/delayed.te", "scale", lambda a: a.astype(np.float64)),
        ("scale/cast.graphcore", "log2_scale", int),
        ("unpack/nibbles", "shape", np.array),
    ],
)
def test_an_argument_may_come_in_another_form(name, argument, change):
    match_with(name, {}, argument, change)


@pytest.mark.parametrize(
    ("name", "options", "argument", "change", "message"),
    [
        ("unpack/nibbles", {}, "shape", lambda s: s[0], r"shape is 8.0, not \[rows, cols\]"),
        ("unpack/gguf.q8_0", {}, "shape", lambda s: (-1, 128), r"shape is \[-1, 128\], not"),
        ("scale/delayed.te", {}, "scale", lambda a: a / np.float64(7), "has dtype float64"),
        ("gemm/block_scaled", {"experts": "contiguous"}, "offsets", lambda a: a[0], r"is \[8\]"),
    ],
)
def test_a_wrong_argument_is_named(name, options, argument, change, message):
    with pytest.raises(InputError, match=message):
        match_with(name, options, argument, change)


def test_a_recipes_options_may_be_numpy_numbers():
    given = {"block": (np.int64(1), np.int64(32)), "amax_min": np.float32(0.5)}
    options = get_contract("quantize/fp8_128x128.deepgemm", given).options.changed()
    assert json.dumps(options) == '{"block": [1, 32], "amax_min": 0.5}'


def test_a_scale_rule_must_be_text():
    with pytest.raises(InputError, match="scale_rule"):
        get_contract("quantize/fp8_row.vllm", {"scale_rule": {}})


def test_inputs_are_rounded_once_in_any_version_of_ml_dtypes():
    tie, little = 1 + 2.0**-8, 2.0**-40
    wide = [tie + little, -tie - little, tie, tie + 2.0**-7 - little, np.inf, 2.0**-134 * tie]
    nearest = [1 + 2.0**-7, -1 - 2.0**-7, 1, 1 + 2.0**-7, np.inf, 2.0**-133]
    assert narrow(wide, FLOAT_DTYPES["bfloat16"]).astype(float).tolist() == nearest
    assert float(narrow(wide[0], FLOAT_DTYPES["bfloat16"])) == nearest[0]
