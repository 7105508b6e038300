"""A real model, forward and backward on a CPU."""

import numpy as np
import pytest
import torch
import transformers
from policies import GEMMS, INPUTS, LOG_ALL, in_float64, logged, policy_of

from bitparity import reference as ref

NAME = "distilbert/distilgpt2"
TEXT = "Low precision is a bargain: half the bytes, twice the speed, and a few values lost. " * 2


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()


@pytest.fixture(scope="module")
def one_pass(model):
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids

    def run():
        output = model(ids[:, :32], labels=ids[:, :32])
        return [output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))]

    return run


def recorded(layer, run):
    """The layer's input, output and their gradients, by torch's own hooks."""
    seen = {}

    def forward(module, arguments, output):
        seen.update(activation=arguments[0].detach(), output=output.detach().clone())

    def backward(module, of_input, of_output):
        seen.update(dgrad=of_input[0], gradient=of_output[0])

    with layer.register_forward_hook(forward), layer.register_full_backward_hook(backward):
        run()
    return {name: tensor.flatten(0, 1) for name, tensor in seen.items()}


def test_a_policy_that_disables_everything_changes_no_bit(model, one_pass):
    before = one_pass()
    logs = {"tensors": ["activation", "gradient", "output", "dgrad"], "stats": "cur_amax"}
    for features in ({}, {"LogTensorStats": logs}):
        with policy_of(DisableFP8Layer={}, **features).applied(model, recipe="mxfp8") as policy:
            after = one_pass()
        assert all(map(torch.equal, before, after))
    assert len(policy.log_stats()) == 25 * 4


def test_statistics_agree_with_float64(model, one_pass):
    name = "transformer.h.2.attn.c_attn"
    layer = model.get_submodule(name)
    seen = recorded(layer, one_pass)
    seen |= {"weight": layer.weight, "wgrad": seen["activation"].T @ seen["gradient"]}
    with policy_of({"exact_layer_names": name}, LogTensorStats=LOG_ALL).applied(model) as policy:
        one_pass()
    stats = policy.log_stats()
    for tensor, values in seen.items():
        assert logged(stats, name, tensor) == pytest.approx(in_float64(values), rel=1e-9), tensor


def test_fake_quant_multiplies_the_references_tensors(model, one_pass):
    def rounded(x, axis):
        recipe = ref.recipe("mxfp4.floor", axis=axis)
        values = ref.dequantize(ref.quantize(x.detach().numpy(), recipe))
        return torch.from_numpy(np.ascontiguousarray(values))

    layer = model.transformer.h[1].mlp.c_fc
    fake = {"gemms": GEMMS, "tensors": INPUTS, "quant_format": "mxfp4.floor"}
    with policy_of({"layer_numbers": 1, "layer_types": "c_fc"}, FakeQuant=fake).applied(model):
        seen = recorded(layer, one_pass)
    weight = layer.weight.T
    y = torch.nn.functional.linear(rounded(seen["activation"], 1), rounded(weight, 1), layer.bias)
    assert torch.equal(seen["output"], y)
    assert torch.equal(seen["dgrad"], rounded(seen["gradient"], 1) @ rounded(weight, 0))
