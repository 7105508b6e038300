"""TEMPORARY: registers the unconverted contracts."""

# mypy: ignore-errors
from bitparity.conformance.core.legacy import register_old
from bitparity.conformance.core.suspect import suspects_for
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.block_scaled import BlockScaledGemm
from bitparity.conformance.ops.gemm.contiguous import ContiguousGemm
from bitparity.conformance.ops.gemm.scaled import ScaledGemm
from bitparity.conformance.ops.gemm.suspects import gemm_suspects
from bitparity.conformance.ops.gemm.weight_only import WeightOnlyGemm

_GEMMS: dict[str, type[ScaledGemm | WeightOnlyGemm | BlockScaledGemm]] = {
    "fp8": ScaledGemm,
    "int8": ScaledGemm,
    "weight_only": WeightOnlyGemm,
    "block_scaled": BlockScaledGemm,
}


def _gemm(name: str, **fields):
    is_contiguous = fields["options"].get("experts") == "contiguous"
    return (ContiguousGemm if is_contiguous else _GEMMS[name.partition("/")[2]])(
        name=name, **fields
    )


register_old(
    "gemm",
    _gemm,
    lambda subject, options: _GEMMS[subject].fields_from(subject, options),
    _GEMMS.keys,
)
suspects_for.register(Gemm, gemm_suspects)
