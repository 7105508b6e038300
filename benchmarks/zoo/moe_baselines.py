"""What the libraries' own tests of an MoE catch: one `randn` call, at their limits."""

import numpy as np
import torch

from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.core.plan import Inputs
from bitparity.reference.base.arrays import FLOAT_DTYPES
from zoo.baselines import answers, kernel_of
from zoo.moe_parts import LoopedLayer
from zoo.specimen import Specimen

# The layer's is one of vLLM's test_block_fp8.py @019d078.
SHAPES = {
    "moe/route": (83, 256),
    "moe/align": (83, 6),
    "moe/combine": (83, 6, 512),
    "moe/layer": (83, 6, 8, 512, 512),
}


def library_tests(specimen: Specimen) -> dict[str, bool]:
    kernel = kernel_of(specimen)
    name = kernel.contract.name
    inputs = kernel.contract.ordinary(SHAPES[name], FLOAT_DTYPES["bfloat16"])
    inputs = with_random_values(inputs)
    outputs = answers(kernel, inputs)
    if name == "moe/align":
        is_equal = all(np.array_equal(got.codes, due.codes) for got, due in outputs.values())
        return {"equal lists on random assignments": not is_equal}
    if name == "moe/route":
        in_order = ([each.values.sort().values for each in pair] for pair in outputs.values())
        is_close = all(torch.allclose(got, due, rtol=1e-2, atol=1e-3) for got, due in in_order)
        return {"SGLang's test of routing (sorted apart, atol 0.001, rtol 0.01)": not is_close}
    got, due = (each.values for each in outputs["out"])
    if name == "moe/layer":
        # As there, the reference is a torch loop that quantises as the kernel does.
        due = LoopedLayer()(*Caller(kernel).arguments(inputs)).float()
    share = torch.isclose(got, due, rtol=0.85, atol=0.1).float().mean().item()
    return {
        "vLLM's test of a layer (atol and rtol 0.035)": not torch.allclose(got, due, 0.035, 0.035),
        "FlashInfer's test of a layer (atol 0.1, rtol 0.85, on 79%)": share < 0.79,
    }


def with_random_values(inputs: Inputs) -> Inputs:
    """Dense values in place of ours. A layer's outputs have a spread of about 1."""
    torch.manual_seed(0)
    drawn = {}
    for name in ("x", "rows", "w13", "w2"):
        if name not in inputs:
            continue
        values = torch.randn(inputs[name].shape)
        if name[0] == "w":
            values *= 2 * values.shape[2] ** -0.5
        if f"{name}_scale" in inputs and name[0] == "w":
            blocks = values.unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
            scales = blocks.abs().amax((2, 4), keepdim=True) / 448
            codes = (blocks / scales).reshape(values.shape).to(torch.float8_e4m3fn)
            drawn[name] = codes.view(torch.uint8).numpy()
            drawn[f"{name}_scale"] = scales.squeeze((2, 4)).numpy()
        else:
            drawn[name] = values.numpy().astype(inputs[name].dtype)
    if "topk_weights" in inputs:
        drawn["topk_weights"] = torch.randn(inputs["topk_weights"].shape).softmax(1).numpy()
    return inputs | drawn
