"""A recipe's fields as the tuned kernels and the general one both read them."""

from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.record import Recipe

SCALE_RULES = ("formula", "floor", "ceil", "rceil", "even")  # `ScaleRule` in recipes.cuh
_NEAREST = ("nearest_even", "ties_away", "ties_toward_zero")


def scale_rule_of(recipe: Recipe) -> str:
    return recipe.scale_rule if recipe.scale_rule in SCALE_RULES[1:] else "formula"


def formats_of(recipe: Recipe) -> dict[str, Format]:
    element = recipe.element_type
    if element.bits > 8:
        raise InputError(f"recipe has {element.name} elements; the kernels take up to 8 bits.")
    rounded = {"rounding": element, "scale_rounding": recipe.scale_type}
    for field, format in rounded.items():
        if format.kind == "table" and getattr(recipe, field) not in _NEAREST:
            raise InputError(
                f"recipe has {field}={getattr(recipe, field)!r}; the kernels round {format.name} "
                f"only to nearest."
            )
    zero_point = get_format(recipe.zero_point_format or "uint8")
    return {"Element": element, "Scale": recipe.scale_type, "ZeroPoint": zero_point}


def formulas_of(recipe: Recipe) -> dict[str, str | None]:
    """In the order of `Formula` in interpreter.cuh."""
    return {
        "tensor_scale": recipe.tensor_scale_rule,
        "amax": recipe.amax_formula,
        "raw_scale": recipe.scale_rule if scale_rule_of(recipe) == "formula" else None,
        "zero_point": recipe.zero_point_rule,
        "factor": recipe.factor,
        "scaled": recipe.element_formula,
        "decoded": recipe.decoder,
    }


def keeps_lone_sign_bit(recipe: Recipe) -> bool:
    """False if the code that is just a sign bit means -0, and the recipe writes +0 for it."""
    element = recipe.element_type
    return recipe.negative_zero or element.kind != "float" or element.specials == "fnuz"
