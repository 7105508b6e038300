"""The operands of `gemm/block_scaled`: those that recipes make, and a few that none does."""

from dataclasses import dataclass

from bitparity.conformance.core.ports import FLOAT32
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import OPERAND_KINDS
from bitparity.reference.recipes.table import RECIPES
from bitparity.reference.recipes.table import recipe as get_recipe


@dataclass(frozen=True)
class Blocks:
    """An operand's elements, under any `scale` for each block of `rows` and `columns`.

    An `outer` scale is a float32 for the whole "tensor" or for each "row", outside the sum.
    """

    element: Format
    scale: Format | None = None
    rows: int = 1
    columns: int = 0
    outer: str | None = None


_INT4, _INT8, _E4M3, _BF16 = map(get_format, ("int4", "int8", "e4m3fn", "bf16"))
OPERANDS = {
    "bf16": Blocks(_BF16),
    "fp16": Blocks(get_format("fp16")),
    "fp8_tensor": Blocks(_E4M3, outer="tensor"),
    "fp8_row": Blocks(_E4M3, outer="row"),
    "int8_row": Blocks(_INT8, outer="row"),
    "int8_1x128": Blocks(_INT8, FLOAT32, 1, 128),
    "int8_128x128": Blocks(_INT8, FLOAT32, 128, 128),
    # The W4A8 weights of vLLM's CUTLASS kernel, and of SGLang's.
    "int4_1x128_e4m3": Blocks(_INT4, _E4M3, 1, 128, outer="row"),
    "int4_1x128_bf16": Blocks(_INT4, _BF16, 1, 128),
}
_OUTER_SCALES = {"tensor": "tensor", "axis": "row"}


def blocks_of(argument: str, name: str) -> Blocks:
    if name in OPERANDS:
        return OPERANDS[name]
    recipe = get_recipe(name)
    rows, columns = recipe.block if isinstance(recipe.block, tuple) else (1, recipe.block)
    is_narrow = OPERAND_KINDS.get(recipe.element) == "fp8" or recipe.element in ("int4", "int8")
    if not is_narrow or recipe.axis != -1 or recipe.zero_point_format:
        raise InputError(
            f"{argument} is {name!r}; give one of signed integers or floats of up to 8 bits, in "
            "blocks along K and without zero points."
        )
    if isinstance(columns, str):
        return Blocks(recipe.element_type, outer=_OUTER_SCALES[columns])
    outer = "tensor" if recipe.tensor_scale and recipe.scale_format == "e4m3fn" else None
    return Blocks(recipe.element_type, recipe.scale_type, rows, columns, outer)


def why_unfit(a: Blocks, b: Blocks) -> str | None:
    """What keeps two operands from being multiplied."""
    if b.scale is None:
        return "b needs blocks along K. gemm/fp8 and gemm/int8 take a scale per row or tensor"
    if a.scale and ((a.columns, a.outer) != (b.columns, b.outer) or a.rows > 1):
        return "they must scale K alike, and a needs a scale for each row"
    are_alike = a.element.kind == b.element.kind and a.element != _INT4
    if not (are_alike or a.element.bits == 16 or (a.element.bits, b.element) == (8, _INT4)):
        return f"no multiplier takes {a.element.name} times {b.element.name}"
    return None


def read_recipe(name: str, value: object) -> str:
    """A family, such as "mxfp4", stands for its first recipe: a GEMM cannot tell them apart."""
    own = {"mxfp8": "mxfp8_e4m3", "bfloat16": "bf16", "float16": "fp16"}.get(str(value), str(value))
    if own in OPERANDS:
        return own
    members = [each for each in RECIPES if each.startswith(f"{own}.")]
    members.sort(key=lambda each: "deepgemm" not in each)
    return get_recipe(members[0] if members else str(getattr(value, "name", value))).name


def usual_partner(name: str) -> str:
    """Tiles of 128 x 128 go with rows of 1 x 128, and 4-bit weights with an operand without
    blocks. Any other recipe goes with itself."""
    a = blocks_of("recipe", name)
    if a.scale is None:
        by_outer = {None: "mxfp4.floor", "row": "int4_1x128_e4m3", "tensor": "int4_1x128_bf16"}
        return "int4.ct" if a.element == _INT8 else by_outer[a.outer]
    tiled = name.replace("1x128", "128x128")
    family = tiled.partition(".")[0]
    return tiled if tiled in RECIPES else family if family in OPERANDS else f"{family}.deepgemm"
