"""How each tensor core adds up products, as data. No vendor documents this."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from bitparity.reference.base.errors import InputError, flag, one_of, whole_number
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import Format, get_format

STEP_ROUNDINGS = ("toward_zero", "nearest_even", "down", "up")
# The formats that one instruction treats alike. A tensor core reads float32 as TF32.
OPERAND_KINDS = {
    **dict.fromkeys(("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m1", "e2m3", "e3m2"), "fp8"),
    "fp16": "fp16",
    "bf16": "bf16",
    "fp32": "tf32",
}
_NO_FLOOR = -300


@dataclass(frozen=True, kw_only=True)
class Accumulation:
    """A model of how a tensor core adds up products.

    One fused step is d = c + a_1 b_1 + ... + a_B b_B, with B = `products`. d is the next c.

    Products are exact, and the exponent of one is the sum of its operands'. Every term, c too, is
    cut to `fraction_bits` below the largest exponent among them, or below `floor` if that is
    larger. The terms are added exactly, and the sum is cut to `result_bits` fraction bits.

    A `widened` model turns FP8 into float16 and takes two steps for each instruction: one over
    k mod 4 in {0, 1}, then one over the rest. With `adds_c_last`, an instruction starts from
    zero, and an ordinary float32 addition brings in c.

    A `block_scaled` instruction takes the operands' block scales too, and their exponents join
    each product's. With a `group`, so many FP4 products are summed exactly and make one term,
    whose exponent is that of their two scales alone.

    With `sum_bits`, as on AMD's matrix cores, the products are cut and summed without c, in
    `interleave` sets that take k in turn. The sets' sums are rounded down to `fraction_bits` below
    the largest product, and added. Then, below the larger of that product and c, their sum is
    rounded down to `sum_bits` and c to `fraction_bits`. A c that lies more than `drops_c_below`
    binades lower counts as zero, and a product beyond float32 as infinite.

    The `unit` "fma" is a float32 multiply-add for each k in turn, and "exact" rounds once.
    Neither reads the other fields.
    """

    name: str = "custom"
    unit: str = "tensor_core"
    products: int = 1
    fraction_bits: int = 23
    result_bits: int = 23
    floor: int = -133
    term_rounding: str = "toward_zero"
    result_rounding: str = "toward_zero"
    flushes_subnormals: bool = False
    widened: bool = False
    adds_c_last: bool = False
    block_scaled: bool = False
    group: int = 1
    sum_bits: int | None = None
    interleave: int = 1
    drops_c_below: int | None = None
    evidence: Evidence = Evidence.DECLARED
    source: str = ""

    def __post_init__(self) -> None:
        one_of("unit", self.unit, ("tensor_core", "fma", "exact"))
        whole_number("products", self.products, 1, 256)
        # With these limits a step's sum is exact in float64.
        whole_number("fraction_bits", self.fraction_bits, 1, 40)
        whole_number("result_bits", self.result_bits, 1, 23)
        whole_number("floor", self.floor, _NO_FLOOR, 0)
        one_of("term_rounding", self.term_rounding, STEP_ROUNDINGS)
        one_of("result_rounding", self.result_rounding, STEP_ROUNDINGS)
        for name in ("flushes_subnormals", "widened", "adds_c_last", "block_scaled"):
            flag(name, getattr(self, name))
        if self.widened and self.products % 2:
            raise InputError(f"products is {self.products}; a widened step takes pairs.")
        for name in ("group", "interleave"):
            if self.products % whole_number(name, getattr(self, name), 1, 16):
                raise InputError(f"products is {self.products}; give a multiple of {name}.")
        for name in ("sum_bits", "drops_c_below"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), self.fraction_bits, 40)
        if self.group > 1 and not self.block_scaled:
            raise InputError("a group is aligned by its scales; set block_scaled too.")
        if self.sum_bits is None and (self.interleave > 1 or self.drops_c_below):
            raise InputError("interleave and drops_c_below need sum_bits, which keeps c apart.")
        if self.block_scaled and (self.widened or self.sum_bits or self.unit != "tensor_core"):
            raise InputError("a block_scaled model is a tensor core without widened or sum_bits.")

    @property
    def depth(self) -> int:
        """How many values of k one instruction takes."""
        return self.products * (1 + self.widened) if self.unit == "tensor_core" else 1

    @property
    def fixes_order(self) -> bool:
        """Whether it decides every bit. Plain "float32" promises only the precision."""
        return self.name != _ANY_ORDER

    def unnamed(self) -> "Accumulation":
        """Its arithmetic alone, which several generations may share."""
        return replace(self, name="custom", evidence=Evidence.DECLARED, source="")

    def describe(self) -> str:
        if self.unit != "tensor_core":
            return "exact sums" if self.unit == "exact" else "float32 multiply-adds"
        traits = {
            "widened to float16": self.widened,
            "c added last": self.adds_c_last,
            "under E8M0 block scales": self.block_scaled and self.group == 1,
            f"E2M1 in exact sums of {self.group} under block scales": self.group > 1,
            f"in {self.interleave} interleaved sums": self.interleave > 1,
            "c aligned apart by rounding down": self.sum_bits,
        }
        step = f"{self.products} products a step, {self.fraction_bits} fraction bits"
        return ", ".join([step, *(text for text, holds in traits.items() if holds)])


_MMA_SIM = "microsoft/MMA-Sim c785138"
_MATLAB = "north-numerical-computing/MATLAB-tensor-core b12b5a7"
_TCGEN05 = "sf-tensor/tcgen05 8fce64d"
_ON_H200 = "recorded on an H200: cuBLAS 13.1, Triton 3.6"
_PROBED = "`bitparity probe` on an H100"
_ANY_ORDER = "float32"

Models = dict[str, Accumulation]


def _core(products: int, bits: int, floor: int = -133, **more: Any) -> Accumulation:
    return Accumulation(
        products=products, fraction_bits=bits, result_bits=min(bits, 23), floor=floor, **more
    )


def _known(evidence: Evidence, source: str, models: Models) -> Models:
    return {kind: replace(m, evidence=evidence, source=source) for kind, m in models.items()}


def _read(sources: Sequence[str], **models: Accumulation) -> Models:
    return _known(Evidence.SOURCE, "; ".join(sources), models)


def _published(gpus: str, **models: Accumulation) -> Models:
    """benchmarks/published_recordings.py replays them."""
    return _known(Evidence.PUBLISHED, f"{_MATLAB}: {gpus}", models)


def _for_any_operands(unit: str, source: str) -> Models:
    return _read([source], **dict.fromkeys(OPERAND_KINDS.values(), Accumulation(unit=unit)))


_AMPERE = {"fp16": _core(8, 24, -132), "bf16": _core(8, 24, -132), "tf32": _core(4, 24, -132)}
_16_BITS = dict.fromkeys(("fp16", "bf16"), _core(16, 25))
_TF32 = _core(8, 25)
_SINCE_HOPPER = {**_16_BITS, "tf32": _TF32}
_EMULATED_FP8 = _core(16, 25, widened=True, adds_c_last=True)
_BLACKWELL = {"fp8": _core(32, 25), **_SINCE_HOPPER}
_MX = _core(32, 25, _NO_FLOOR, block_scaled=True)
# sf-tensor/tcgen05 has groups of 4 for NVFP4, but its recorded words fit these groups as well.
_FP4 = _core(64, 35, -139, block_scaled=True, group=16)
_CDNA3 = _core(8, 24, _NO_FLOOR, result_rounding="nearest_even", sum_bits=31)

# By name, then by kind of operand.
ACCUMULATIONS: dict[str, Models] = {
    name: {kind: replace(model, name=name) for kind, model in models.items()}
    for name, models in {
        "exact": _for_any_operands("exact", "the exact sum, rounded once"),
        _ANY_ORDER: _for_any_operands("fma", "IEEE 754, in any order"),
        "float32.in_order": _for_any_operands("fma", "IEEE 754, from k = 0 up"),
        "volta.mma_sync": _published("V100", fp16=_core(4, 23)),
        "ampere.mma_sync": _published("A100, A2", **_AMPERE),
        "ada.mma_sync": _published("RTX 1000 Ada, L40S", fp8=_core(16, 13, -132), **_AMPERE),
        "hopper.wgmma": {
            **_known(Evidence.HARDWARE, _ON_H200, {"fp8": _core(32, 13), **_16_BITS}),
            **_known(Evidence.HARDWARE, _PROBED, {"tf32": _TF32}),
        },
        "hopper.mma_sync": _known(
            Evidence.HARDWARE, _PROBED, {"fp8": _EMULATED_FP8, **_SINCE_HOPPER}
        ),
        # What Triton makes of FP8 when it does not use wgmma.
        "hopper.mma_sync_widened": _known(
            Evidence.HARDWARE, _ON_H200, {"fp8": _core(16, 25, widened=True)}
        ),
        "blackwell.mma_sync": {
            **_published("B200", fp8=_EMULATED_FP8, **_16_BITS),
            **_published("B200, with 4 of a step's 8 products", tf32=_TF32),
        },
        "blackwell.tcgen05": _read([_MMA_SIM, _TCGEN05], **_BLACKWELL),
        "blackwell.tcgen05_mx": _read([_MMA_SIM, _TCGEN05], fp8=_MX),
        "blackwell.tcgen05_fp4": _read([_MMA_SIM, _TCGEN05], fp8=_FP4),
        "rtx_blackwell.mma_sync": _read([_MMA_SIM, _MATLAB], **_BLACKWELL),
        "rtx_blackwell.mma_sync_mx": _read([_MMA_SIM], fp8=_MX),
        "rtx_blackwell.mma_sync_fp4": _read([_MMA_SIM], fp8=_FP4),
        "cdna3.mfma": _read(
            [_MMA_SIM, _MATLAB],
            fp8=replace(_CDNA3, products=16, interleave=2, drops_c_below=25),
            fp16=_CDNA3,
            bf16=_CDNA3,
            tf32=replace(_CDNA3, products=4),
        ),
    }.items()
}


def operand_kind(operands: object) -> str:
    """The kind of operand that a format or dtype is: fp8, fp16, bf16 or tf32."""
    if isinstance(operands, str) and operands in OPERAND_KINDS.values():
        return operands
    name = get_format(operands).name
    if name not in OPERAND_KINDS:
        raise InputError(
            f"no tensor-core model takes {name} operands; use one of {', '.join(OPERAND_KINDS)}."
        )
    return OPERAND_KINDS[name]


def accumulation(name: str | Accumulation, operands: object, **changes: Any) -> Accumulation:
    """Look up a tensor-core model for operands of this format. `changes` replace its fields."""
    if isinstance(name, Accumulation):
        model = name
    else:
        models = ACCUMULATIONS[one_of("accumulation", name, ACCUMULATIONS)]
        kind = operand_kind(operands)
        if kind not in models:
            raise InputError(
                f"accumulation {name!r} takes {', '.join(models)} operands, not {kind}."
            )
        model = models[kind]
    if not changes:
        return model
    for field in changes:
        one_of("field", field, [entry.name for entry in fields(Accumulation)])
    return replace(model.unnamed(), **changes)


def require_block_scales(model: Accumulation, formats: Sequence[Format], block: int) -> None:
    """For a `block_scaled` model. `formats` are a's and b's, and then those of their scales."""
    elements, scales = ({each.name for each in pair} for pair in (formats[:2], formats[2:]))
    if model.group > 1:
        multiple, takes = model.group, "e2m1 operands under e8m0 or e4m3fn scales"
        fits = elements == {"e2m1"} and scales in ({"e8m0"}, {"e4m3fn"})
    else:
        multiple, takes, fits = model.products, "e8m0 scales", scales == {"e8m0"}
    if not fits or block % multiple:
        given = "{} and {} under {} and {} scales".format
        found = f"{given(*(each.name for each in formats))} for {block}" if scales else "none"
        raise InputError(
            f"accumulation {model.name!r} takes {takes}, each for a multiple of {multiple} values "
            f"of k, but here there are {found}."
        )
