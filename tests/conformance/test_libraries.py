"""The shipped adapters find the libraries' real faults, with no input written for the purpose."""

import re
from importlib import metadata

import pytest

from bitparity.conformance import check, implements
from bitparity.conformance.adapters.libraries import discovery
from bitparity.conformance.engine.known import SHIPPED
from zoo import parts

FINDINGS = [
    ("torch", "cast/e4m3fn:torch", "boundaries", "input-rounded-to-float32"),
    ("torch", "cast/e8m0:torch", "tiny", "subnormal-result"),
    ("triton", "decode/e4m3fn:triton.interpreter", "nonfinite", "nan-code"),
    ("jax", "cast/e8m0:jax", "tiny", "subnormal-result"),
    ("torchao", "quantize/mxfp8_e4m3.floor:torchao", "tiny", "lowest-scale-halves"),
    ("torchao", "quantize/mxfp8_e4m3.rceil:torchao", "tiny", "lowest-scale-zeroes"),
    ("torchao", "quantize/mxfp8_e4m3.rceil:torchao", "boundaries", "float-log2"),
    (
        "torchao",
        "quantize/nvfp4.torchao+tensor_scale-computed:torchao",
        "tiny",
        "zero-tensor+tiny-tensor",
    ),
    ("torchao", "quantize/fp8_row.torchao:torchao", "tiny", "zero-block"),
    ("gguf", "quantize/mxfp4.gguf+code_layout-row_major:gguf", "boundaries", "float-log2"),
    ("gguf", "quantize/mxfp4.gguf+code_layout-row_major:gguf", "tiny", "lowest-scale"),
    ("gguf", "quantize/mxfp4.gguf+code_layout-row_major:gguf", "nonfinite", "nan"),
    ("compressed-tensors", "quantize/mxfp4.ct:compressed-tensors", "nonfinite", "nan"),
    ("compressed-tensors", "quantize/mxfp4.ct:compressed-tensors", "boundaries", "highest-scale"),
    (
        "bitsandbytes",
        "dequantize/nf4.bnb_cpu+code_layout-nibbles_high_first:bitsandbytes",
        "strides",
        "strides-ignored",
    ),
]


@pytest.mark.parametrize(("library", "kernel_id", "name", "cause"), FINDINGS)
def test_a_real_fault_is_found_named_and_known(library, kernel_id, name, cause):
    (kernel,) = (each for each in discovery.library_kernels(library, "cpu") if each.id == kernel_id)
    verdict = check(kernel.function, only=name, known_failures=SHIPPED)
    (result,) = verdict.results
    assert set(cause.split("+")) <= set(re.split("[+#]", str(result.pin))), str(verdict)
    assert result.status == "xfail", str(verdict)


@pytest.mark.parametrize(
    "library", ["torch", "torchao", "ml_dtypes", "gguf", "compressed-tensors", "bitsandbytes"]
)
def test_a_library_is_right_on_ordinary_values(library):
    for kernel in discovery.library_kernels(library, "cpu"):
        verdict = check(kernel.function, only="values", known_failures=SHIPPED)
        assert verdict.passed, str(verdict)


def acme_kernels(device):
    yield implements("cast/e4m3fn", name="acme", device=device)(lambda x: parts.e4m3(x))


def test_another_package_plugs_in_through_an_entry_point(monkeypatch):
    point = metadata.EntryPoint("acme", f"{__name__}:acme_kernels", discovery.ENTRY_POINT_GROUP)
    monkeypatch.setattr(metadata, "entry_points", lambda group: metadata.EntryPoints([point]))
    assert [kernel.id for kernel in discovery.library_kernels("acme", "cpu")] == [
        "cast/e4m3fn:acme"
    ]
