"""Correct kernels that share nothing with the reference raise no alarm."""

import pytest
import torch

from bitparity.conformance import assert_matches, check
from bitparity.conformance.calling.frameworks import tensor_from
from bitparity.conformance.core.plan import Plan
from bitparity.conformance.core.settings import PROFILES
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.ops.fused import cases as rows
from bitparity.conformance.ops.fused.base import OPTIONS_OF
from bitparity.reference.base.arrays import FLOAT_DTYPES
from zoo.fused_faults import NO_STATISTICS, without_statistics
from zoo.fused_parts import Te, in_input_type, native_layernorm, native_layernorm_backward, welford

VERSIONS = [
    *((op, getattr(Te(), op)) for op in OPTIONS_OF if hasattr(Te, op)),
    ("layernorm_plain", native_layernorm),
    ("layernorm_backward", native_layernorm_backward),
]
ROUNDING_TWICE = Te(factor=in_input_type, intermediate=in_input_type)
BOTH_ROUNDINGS = {"factor_dtype": "input", "intermediate_dtype": "input"}


def in_float64(x, gamma, beta):
    wide = x.double(), x.shape[1:], gamma.double(), beta.double()
    y, mu, rsigma = torch.native_layer_norm(*wide, 1e-5)
    return y.float().to(x.dtype), mu.float(), rsigma.float()


@pytest.mark.sampled(every=20)
@pytest.mark.parametrize(
    ("op", "kernel", "options"),
    [
        *((op, kernel, {}) for op, kernel in VERSIONS),
        ("layernorm", Te(moments=welford).layernorm, {"dtypes": ["float32"]}),
        ("layernorm", without_statistics(Te(moments=welford)), NO_STATISTICS | {"chain": 768}),
        ("layernorm_plain", in_float64, {}),
        ("rmsnorm_plain", Te().rmsnorm_plain, {"weight_dtype": "float32"}),
        ("rmsnorm", ROUNDING_TWICE.rmsnorm, BOTH_ROUNDINGS),
        ("silu_mul_quantize", ROUNDING_TWICE.silu_mul_quantize, BOTH_ROUNDINGS),
        ("cast_back", lambda codes, inverse: codes.view(torch.float8_e4m3fn).float() * inverse, {}),
        ("transpose", lambda codes: codes.t().contiguous(), {}),
    ],
)
def test_an_eager_version_passes(op, kernel, options, target):
    options = {"dtypes": ["float32", "bfloat16"], "device": target.device, **options}
    verdict = check(
        kernel, f"fused/{op}", skip=["memory", "strides", "repeat", "shapes"], **options
    )
    assert verdict.passed, str(verdict)


@pytest.mark.slow
def test_compiled_versions_pass(target):
    contracts = [get_contract(f"fused/{op}") for op, _ in VERSIONS]

    # One graph, since each start of the compiler costs more than all of these kernels.
    @torch.compile(fullgraph=True, dynamic=False)
    def all_of_them(arguments):
        return [kernel(*given) for (_, kernel), given in zip(VERSIONS, arguments, strict=True)]

    plan = Plan(PROFILES["quick"], FLOAT_DTYPES["bfloat16"])
    matrices = [x for make in rows.CASES.values() for _, x in make(plan)]
    plain = [x for x in matrices if x.shape == plan.plain_shape()]
    assert len(plain) >= 10
    for x in [rows.activations(plan.plain_shape(), plan.dtype), *plain]:
        arrays = [contract.signature.arguments(contract.from_values(x)) for contract in contracts]
        arguments = [[tensor_from(a).to(target.device) for a in each] for each in arrays]
        for contract, given, outputs in zip(
            contracts, arguments, all_of_them(arguments), strict=True
        ):
            assert_matches(contract.name, given, outputs)
