"""The shipped adapters find the libraries' real faults, with no input written for the purpose."""

import re
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bitparity.conformance import check, implements
from bitparity.conformance.adapters.libraries import discovery
from bitparity.conformance.adapters.libraries.for_sglang import prebuilt
from bitparity.conformance.adapters.libraries.for_vllm import quantizers
from bitparity.conformance.engine.api import kernels_of
from bitparity.conformance.engine.known import SHIPPED
from bitparity.reference.base.errors import SetupError
from zoo import parts

ROOT = Path(__file__).parents[2]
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


@pytest.mark.sampled(every=9)
@pytest.mark.parametrize(("library", "kernel_id", "name", "cause"), FINDINGS)
def test_a_real_fault_is_found_named_and_known(library, kernel_id, name, cause):
    (kernel,) = (each for each in discovery.library_kernels(library, "cpu") if each.id == kernel_id)
    verdict = check(kernel.function, only=name, known_failures=SHIPPED)
    (result,) = verdict.results
    assert set(cause.split("+")) <= set(re.split("[+#]", str(result.pin))), str(verdict)
    assert result.status == "xfail", str(verdict)


@pytest.mark.slow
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


@pytest.fixture
def installed(monkeypatch):
    """Pretends that a library is there, as an empty module, on a GPU of some capability."""

    def install(module, version, capability=(9, 0), **attributes):
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**attributes))
        monkeypatch.setattr(metadata, "version", lambda distribution: version)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    return install


def claims_of(part):
    return {kernel.id: kernel for f in part.kernels("cuda:0") for kernel in kernels_of(f, None, {})}


@pytest.mark.parametrize(
    ("version", "tensor", "groups"),
    [
        ("0.24.0", "fp8_tensor.vllm", "fp8_1x128.vllm"),
        ("0.33.1rc2+cu130", "fp8_tensor.vllm", "fp8_1x128.vllm_0.36"),
        ("0.36.0", "fp8_tensor.vllm_0.36", "fp8_1x128.vllm_0.36"),
    ],
)
def test_vllms_recipes_follow_its_version(installed, version, tensor, groups):
    installed("vllm", version)
    assert {
        f"quantize/{tensor}:vllm.scaled_fp8_quant",
        f"quantize/{groups}:vllm.per_token_group_quant_fp8",
    } <= claims_of(quantizers).keys()


@pytest.mark.parametrize(("capability", "build"), [((9, 0), "sglang_fast"), ((8, 9), "sglang")])
def test_sglangs_recipes_follow_the_gpu(installed, capability, build):
    installed("sgl_kernel", "0.4.4", capability, sgl_per_token_quant_fp8=print)
    assert list(claims_of(prebuilt)) == [f"quantize/fp8_row.{build}:sglang.sgl_per_token_quant_fp8"]


def test_a_missing_operator_fails_only_its_own_kernels(installed):
    installed("vllm._custom_ops", "0.36.0", scaled_int8_quant=lambda x: ("codes", "scales", None))
    claims, x = claims_of(quantizers), torch.ones(2, 128)
    assert claims["quantize/int8_row.vllm:vllm.scaled_int8_quant"].function(x) == (
        "codes",
        "scales",
    )
    with pytest.raises(AttributeError, match="scaled_fp8_quant"):
        claims["quantize/fp8_row.vllm:vllm.scaled_fp8_quant"].function(x)


def test_a_gpu_library_has_no_kernels_for_the_host(installed):
    installed("vllm", "0.36.0")
    with pytest.raises(SetupError, match="no kernels for cpu"):
        discovery.library_kernels("vllm", "cpu")
