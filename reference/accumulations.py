"""How each tensor core adds up products, as data. No vendor documents this."""

from dataclasses import dataclass, fields, replace
from typing import Any

from bitparity.reference.errors import InputError, flag, one_of, whole_number
from bitparity.reference.evidence import Evidence
from bitparity.reference.formats import get_format

STEP_ROUNDINGS = ("toward_zero", "nearest_even", "down", "up")
# The formats that one instruction treats alike. A tensor core reads float32 as TF32.
OPERAND_KINDS = {
    **dict.fromkeys(("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m1", "e2m3", "e3m2"), "fp8"),
    "fp16": "fp16",
    "bf16": "bf16",
    "fp32": "tf32",
}


@dataclass(frozen=True, kw_only=True)
class Accumulation:
    """One fused step, d = c + a_1 b_1 + ... + a_B b_B, with B = `products`. d is the next c.

    Products are exact, and the exponent of one is the sum of its operands'. Every term, c too, is
    cut to `fraction_bits` below the largest exponent among them, or below `floor` if that is
    larger. The terms are added exactly, and the sum is cut to `result_bits` fraction bits.

    A `widened` model turns FP8 into float16 and takes two steps for each instruction: one over
    k mod 4 in {0, 1}, then one over the rest. With `adds_c_last`, an instruction starts from
    zero, and an ordinary float32 addition brings in c.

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
    evidence: Evidence = Evidence.DECLARED
    source: str = ""

    def __post_init__(self) -> None:
        one_of("unit", self.unit, ("tensor_core", "fma", "exact"))
        whole_number("products", self.products, 1, 256)
        # With these limits a step's sum is exact in float64.
        whole_number("fraction_bits", self.fraction_bits, 1, 40)
        whole_number("result_bits", self.result_bits, 1, 23)
        whole_number("floor", self.floor, -300, 0)
        one_of("term_rounding", self.term_rounding, STEP_ROUNDINGS)
        one_of("result_rounding", self.result_rounding, STEP_ROUNDINGS)
        for name in ("flushes_subnormals", "widened", "adds_c_last"):
            flag(name, getattr(self, name))
        if self.widened and self.products % 2:
            raise InputError(f"products is {self.products}; a widened step takes pairs.")

    @property
    def depth(self) -> int:
        """How many values of k one instruction takes."""
        return self.products * (1 + self.widened) if self.unit == "tensor_core" else 1

    def describe(self) -> str:
        if self.unit != "tensor_core":
            return "exact sums" if self.unit == "exact" else "float32 multiply-adds"
        widening = ", widened to float16" if self.widened else ""
        widening += ", c added last" * self.adds_c_last
        return f"{self.products} products a step, {self.fraction_bits} fraction bits{widening}"


_SIMULATORS = "microsoft/MMA-Sim c785138; north-numerical-computing/MATLAB-tensor-core b12b5a7"
_RECORDED = "recorded on an H200: cuBLAS 13.1, Triton 3.6"
_ANY_ORDER = "float32"


def _core(products: int, bits: int, floor: int = -133, **more: Any) -> Accumulation:
    return Accumulation(
        products=products,
        fraction_bits=bits,
        result_bits=min(bits, 23),
        floor=floor,
        **{"evidence": Evidence.SOURCE, "source": _SIMULATORS, **more},
    )


def _recorded(model: Accumulation) -> Accumulation:
    return replace(model, evidence=Evidence.HARDWARE, source=_RECORDED)


def _probed(models: dict[str, Accumulation]) -> dict[str, Accumulation]:
    source = "`bitparity probe` on an H100"
    return {k: replace(m, evidence=Evidence.HARDWARE, source=source) for k, m in models.items()}


def _for_any_operands(unit: str, source: str) -> dict[str, Accumulation]:
    model = Accumulation(unit=unit, evidence=Evidence.SOURCE, source=source)
    return dict.fromkeys(OPERAND_KINDS.values(), model)


_AMPERE = {"fp16": _core(8, 24, -132), "bf16": _core(8, 24, -132), "tf32": _core(4, 24, -132)}
_WIDE = _core(16, 25)
_SINCE_HOPPER = {"fp16": _WIDE, "bf16": _WIDE, "tf32": _core(8, 25)}
_EMULATED_FP8 = _core(16, 25, widened=True, adds_c_last=True)

# By name, then by kind of operand.
ACCUMULATIONS: dict[str, dict[str, Accumulation]] = {
    name: {kind: replace(model, name=name) for kind, model in models.items()}
    for name, models in {
        "exact": _for_any_operands("exact", "the exact sum, rounded once"),
        _ANY_ORDER: _for_any_operands("fma", "IEEE 754, in any order"),
        "float32.in_order": _for_any_operands("fma", "IEEE 754, from k = 0 up"),
        "volta.mma_sync": {"fp16": _core(4, 23)},
        "ampere.mma_sync": _AMPERE,
        "ada.mma_sync": {"fp8": _core(16, 13, -132), **_AMPERE},
        "hopper.wgmma": {
            "fp8": _recorded(_core(32, 13)),
            **_probed(_SINCE_HOPPER),
            **dict.fromkeys(("fp16", "bf16"), _recorded(_WIDE)),
        },
        "hopper.mma_sync": _probed({"fp8": _EMULATED_FP8, **_SINCE_HOPPER}),
        # What Triton makes of FP8 when it does not use wgmma.
        "hopper.mma_sync_widened": {"fp8": _recorded(_core(16, 25, widened=True))},
        "blackwell.mma_sync": {"fp8": _EMULATED_FP8, **_SINCE_HOPPER},
        "blackwell.tcgen05": {"fp8": _core(32, 25), **_SINCE_HOPPER},
        "rtx_blackwell.mma_sync": {"fp8": _core(32, 25), **_SINCE_HOPPER},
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
    """The model of this name for operands of this format, with any of its fields changed."""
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
    declared: dict[str, Any] = {"name": "custom", "evidence": Evidence.DECLARED, "source": ""}
    return replace(model, **declared | changes)


def fixes_order(model: Accumulation) -> bool:
    """Whether the model decides every bit. Plain "float32" promises only the precision."""
    return model.name != _ANY_ORDER
