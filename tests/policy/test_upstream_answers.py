"""The answers of TransformerEngine's debug API: release 2.21, and b6b3abc for `postquantize`."""

from pathlib import Path

import pytest
import torch
from policies import GEMMS, gaussian, in_float64, logged, policy_of

from bitparity.conformance.policy import Policy, QuantizedTensor, Quantizer
from bitparity.conformance.policy.document import PolicyWarning
from bitparity.reference import InputError

FOLDER = Path(__file__).parents[1] / "data" / "policies"
QKV, FC1 = "decoder.1.attn.qkv", "decoder.1.mlp.fc1"
FP8, MODIFY = "fp8_gemm_enabled", "modify_tensor_enabled"
INSPECT, AFTER = "inspect_tensor_enabled", "inspect_tensor_postquantize_enabled"


def load(name):
    return Policy.load(name and FOLDER / f"{name}.yaml")


ANSWERS = [
    ("", QKV, FP8, "fprop", None, 0, (True, None)),
    ("", QKV, MODIFY, "fprop", "activation", 0, (False, None)),
    ("", QKV, INSPECT, None, "activation", 0, (False, None)),
    ("", QKV, AFTER, "fprop", "activation", 0, (False, None)),
    *(("disable_gemms", QKV, FP8, gemm, None, 0, (gemm == "fprop", None)) for gemm in GEMMS),
    *(("disable_layer", FC1, FP8, gemm, None, 0, (True, None)) for gemm in GEMMS),
    *(("disable_layer", QKV, FP8, gemm, None, 0, (False, None)) for gemm in GEMMS),
    ("per_tensor_scaling", FC1, MODIFY, "fprop", "activation", 0, (True, 1)),
    ("per_tensor_scaling", FC1, MODIFY, "fprop", "weight", 0, (True, 1)),
    ("per_tensor_scaling", FC1, MODIFY, "dgrad", "gradient", 0, (True, 1)),
    ("per_tensor_scaling", FC1, MODIFY, "dgrad", "weight", 0, (False, None)),
    ("per_tensor_scaling", FC1, MODIFY, "wgrad", "gradient", 0, (False, None)),
    ("per_tensor_scaling", FC1, MODIFY, "wgrad", "activation", 0, (False, None)),
    ("per_tensor_scaling", "decoder.1.mlp.fc4", MODIFY, "fprop", "activation", 0, (False, None)),
    ("fake_quant", FC1, MODIFY, "fprop", "activation", 0, (True, 1)),
    ("fake_quant", FC1, MODIFY, "dgrad", "gradient", 0, (True, 1)),
    ("fake_quant", "decoder.1.fc2", FP8, "wgrad", None, 0, (True, None)),
    ("statistics", FC1, INSPECT, None, "activation", 201, (False, 202)),
    ("statistics", FC1, INSPECT, None, "gradient", 200, (True, 205)),
    ("statistics", FC1, AFTER, "wgrad", "gradient", 200, (True, 205)),
    ("statistics", FC1, AFTER, "fprop", "activation", 201, (False, None)),
    ("statistics", "decoder.2.mlp.fc1", INSPECT, None, "activation", 200, (False, None)),
    ("statistics", "decoder.2.mlp.fc1", AFTER, "wgrad", "gradient", 200, (False, None)),
    ("statistics", "decoder.7.mlp.fc1", INSPECT, None, "weight", 201, (False, 205)),
]


@pytest.mark.parametrize(("file", "layer", "call", "gemm", "tensor", "step", "answer"), ANSWERS)
def test_each_answer_twice(file, layer, call, gemm, tensor, step, answer):
    ask = getattr(load(file), call)
    named = {key: value for key, value in {"gemm": gemm, "tensor_name": tensor}.items() if value}
    assert [ask(layer, iteration=step, **named) for _ in range(2)] == [answer] * 2


def test_a_loop_over_gemms_gets_each_ones_answer():
    policy = load("per_tensor_scaling")
    flags = [policy.modify_tensor_enabled(FC1, gemm, "gradient", 0)[0] for gemm in GEMMS]
    assert flags == [False, True, False]
    assert [policy.fp8_gemm_enabled(FC1, gemm, 0)[0] for gemm in GEMMS] == [True, True, False]


@pytest.mark.parametrize(
    ("gemm", "name", "quantizer", "dtype"),
    [
        ("fprop", "activation", Quantizer("FP8E4M3"), torch.float8_e4m3fn),
        ("dgrad", "gradient", Quantizer("FP8E5M2"), torch.float8_e5m2),
        ("dgrad", "gradient", "e4m3fn", torch.float8_e4m3fn),
        ("dgrad", "gradient", None, torch.float8_e5m2),
    ],
)
def test_per_tensor_scaling_casts_to_the_quantizers_format(gemm, name, quantizer, dtype):
    x = gaussian(24, 2046)
    cast = load("per_tensor_scaling").modify_tensor(
        layer_name=FC1, gemm=gemm, tensor_name=name, tensor=x, default_quantizer=quantizer
    )
    scale = torch.tensor(torch.finfo(dtype).max) / x.abs().max()
    assert isinstance(cast, QuantizedTensor)
    assert f"torch.{cast.format.dtype}" == str(dtype)
    assert torch.equal(cast.codes, (x * scale).to(dtype).view(torch.uint8))
    assert torch.equal(cast.dequantize(), (x * scale).to(dtype).float() * (1 / scale))


@pytest.mark.parametrize(
    ("gemm", "name", "dtype"),
    [("fprop", "activation", torch.float8_e4m3fn), ("dgrad", "gradient", torch.float8_e5m2)],
)
def test_fake_quant_needs_no_quantizer(gemm, name, dtype):
    policy = load("fake_quant")
    assert policy.fp8_gemm_enabled(FC1, gemm, 0) == (False, None)
    for seed in range(8):
        x, out = gaussian(24, 70, seed=seed), torch.empty(24, 70)
        # A number over a tensor is a reciprocal and a product, here as in TransformerEngine.
        scale = torch.finfo(dtype).max / x.abs().max()
        wanted = (x * scale).to(dtype).float() * (1 / scale)
        assert torch.equal(policy.modify_tensor(FC1, gemm, name, x, None, 0), wanted)
        assert policy.modify_tensor(FC1, gemm, name, x, out=out) is None
        assert torch.equal(out, wanted)
    with pytest.raises(NotImplementedError, match="no feature modifies"):
        policy.modify_tensor(FC1, "wgrad", name, x)


@pytest.mark.parametrize(
    ("number", "tensor", "names"),
    [
        (1, "activation", ["cur_amax", "dynamic_range"]),
        (6, "activation", ["cur_amax", "dynamic_range", "mean", "std", "l1_norm"]),
        (7, "weight", ["mean", "std", "l1_norm", "min", "max"]),
    ],
)
def test_a_feed_logs_its_statistics_and_no_others(number, tensor, names):
    policy, layer, x = load("statistics"), f"decoder.{number}.mlp.fc1", gaussian(100, 100, 5)
    policy.inspect_tensor(layer, tensor=x, tensor_name=tensor, iteration=200, tp_group=None)
    wanted = {(layer, tensor, name, 200): in_float64(x)[name] for name in names}
    assert policy.log_stats() == pytest.approx(wanted, rel=1e-12)
    policy.inspect_tensor(layer, tensor=x, tensor_name=tensor, iteration=201)
    assert policy.log_stats() == {}


def test_underflows_are_the_zero_bytes_of_the_rowwise_copy():
    policy, codes = load("statistics"), torch.tensor([0, 0x80, 0, 1, 0x38], dtype=torch.uint8)
    for rowwise, fed in ((True, codes.view(torch.float8_e4m3fn)), (False, codes * 0)):
        policy.inspect_tensor_postquantize(
            FC1, tensor=fed, tensor_name="gradient", iteration=200, rowwise=rowwise, tp_group=None
        )
    assert policy.log_stats() == {(FC1, "gradient", "underflows%", 200): 40}


@pytest.mark.parametrize("shift", [0, 50])
def test_two_feeds_equal_their_concatenation(shift):
    policy, layer = load("statistics"), "decoder.5.mlp.fc1"
    halves = gaussian(1024, 1024), gaussian(1024, 1024, seed=1) + shift

    def after(*feeds):
        for x in feeds:
            policy.inspect_tensor(layer, "activation", x, 1)
            policy.inspect_tensor_postquantize(layer, "activation", x.to(torch.float8_e4m3fn), 1)
        return logged(policy.log_stats(), layer, "activation")

    apart = after(*halves)
    assert len(apart) == 6
    assert apart == pytest.approx(after(torch.cat(halves)), rel=1e-12)


def show(policy, name, tensor, quantized, quantizer=None):
    """The calls that a layer of release 2.21 makes for one tensor."""
    common = {"layer_name": "a", "tensor_name": name, "iteration": 0}
    parallel = {"tp_group": None, "tp_size": 1}
    if policy.inspect_tensor_enabled(**common)[0]:
        copies = {"rowwise_quantized_tensor": quantized, "columnwise_quantized_tensor": quantized}
        policy.inspect_tensor(**common, **parallel, **copies, tensor=tensor, quantizer=quantizer)
    if quantizer and policy.inspect_tensor_postquantize_enabled(**common, gemm="fprop")[0]:
        for rowwise in (True, False):
            policy.inspect_tensor_postquantize(
                **common, **parallel, tensor=quantized, rowwise=rowwise
            )


def test_one_call_logs_values_and_losses_and_counts_a_tensor_once():
    policy = policy_of(
        LogTensorStats={"tensors": "gradient", "stats": "l1_norm"},
        LogFp8TensorStats={"tensors": "gradient", "stats": ["underflows%", "mse", "mxfp8_mse"]},
    )
    quantizer, tiny = Quantizer("FP8E4M3"), 2.0**-20
    for x in (torch.tensor([[0, 0, 0, 448.0]]), torch.tensor([[0, tiny, -tiny, 448]])):
        show(policy, "gradient", x, quantizer(x), quantizer)
    assert logged(policy.log_stats(), "a", "gradient") == {
        "l1_norm": 896 + 2 * tiny,
        "underflows%": 25,
        "mse": tiny**2 / 4,
        "mxfp8_mse": tiny**2 / 4,
    }


def test_bare_codes_give_underflows_and_high_precision_a_warning():
    policy = policy_of(LogFp8TensorStats={"tensors": "activation", "stats": "underflows%"})
    x = torch.tensor([[0, 0, -1e-9, 1]])
    show(policy, "activation", x, x.to(torch.float8_e4m3fn))
    assert logged(policy.log_stats(), "a", "activation") == {"underflows%": 25}
    with pytest.warns(PolicyWarning, match="skips the activation of a"):
        show(policy, "activation", x, x)
    assert policy.log_stats() == {}
    with pytest.raises(InputError, match="has 4 elements, but 2 codes"):
        show(policy, "activation", x, torch.zeros(2, dtype=torch.uint8))


def test_a_weight_that_exists_only_quantised_is_measured_once_a_step():
    policy = policy_of(
        LogTensorStats={"tensors": "weight", "stats": "l1_norm"},
        LogFp8TensorStats={"tensors": "weight", "stats": "scale_inv_max"},
    )
    quantizer = Quantizer("FP8E4M3")
    for _ in range(2):
        show(policy, "weight", None, quantizer(torch.tensor([[896.0, 33]])), quantizer)
    assert logged(policy.log_stats(), "a", "weight") == {"l1_norm": 928, "scale_inv_max": 2}
