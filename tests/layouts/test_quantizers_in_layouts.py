"""The in-tree quantisers, writing straight into the libraries' layouts."""

import pytest

from bitparity import device
from bitparity.conformance import identify
from bitparity.conformance.adapters.in_tree import in_tree_kernel
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.run import run_check
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.device.runtime.targets import get_target
from bitparity.reference import InputError


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("contract", "options"),
    [
        ("quantize/int4.ft", {"code_layout": "ft.sm80.int4"}),
        ("quantize/int8.ft", {"code_layout": "trtllm.sm90.int8", "experts": True}),
        (
            "quantize/mxfp4.floor",
            {"code_layout": "gpt_oss.blocks", "scale_layout": "trtllm_gen.scales32"},
        ),
        (
            "quantize/mxfp6_e2m3.rceil",
            {"code_layout": "stream_6bit", "scale_layout": "scale_cdna4"},
        ),
        ("quantize/mxfp8_e4m3.rceil", {"scale_layout": "deepgemm.ue8m0"}),
        ("quantize/fp8_1x128.deepgemm", {"scale_layout": "deepgemm.mn_major"}),
        (
            "dequantize/mxfp4.gguf",
            {"code_layout": "gpt_oss.blocks", "scale_layout": "deepgemm.ue8m0"},
        ),
        ("dequantize/q4_0.gguf", {"code_layout": "gptq.int4"}),
    ],
)
def test_every_shape(contract, options):
    kernel = in_tree_kernel(contract, options, get_target(), None)
    result = run_check(kernel, "shapes", Settings()).result
    assert (result.status, result.reason) == ("pass", "")


@pytest.mark.parametrize(
    ("contract", "layout"),
    [("quantize/int4.ft", "gptq.int4"), ("quantize/mxfp4.floor", "awq.int4")],
)
def test_a_layout_for_other_codes_is_refused(contract, layout):
    with pytest.raises(InputError, match="holds uint4 codes"):
        get_contract(contract, {"code_layout": layout})


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("layout", ["column_major", "deepgemm.mn_major", "te.blockwise"])
def test_identify_tells_layouts_apart_by_their_padding(layout):
    found = identify(lambda x: device.quantize(x, "fp8_1x128.deepgemm", scale_layout=layout))
    assert [match.options for match in found.matches] == [{"scale_layout": layout}]
