"""The options that several fused contracts take."""

from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.options import VALUE_DTYPES, dtype_name
from bitparity.reference.base.arrays import FLOAT_DTYPES, DType
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.bounds.activations import TANH_ERRORS
from bitparity.reference.bounds.norms import Norm
from bitparity.reference.formats.table import FORMATS, Format, get_format

_FP8 = [name for name, entry in FORMATS.items() if entry.bits == 8 and entry.kind == "float"]


def format_option(options: Options) -> Format:
    return get_format(
        options.take(
            "format", "e4m3fn", lambda value: one_of("format", get_format(value).name, _FP8)
        )
    )


def math_option(options: Options) -> str:
    return options.choice("math", "libm", TANH_ERRORS)


def dtype_option(options: Options, name: str) -> str:
    """The type that an intermediate is rounded to. "input" is that of the first input."""
    known = ("input", *VALUE_DTYPES)
    return str(options.take(name, "float32", lambda value: one_of(name, dtype_name(value), known)))


def weight_dtype_option(options: Options) -> str:
    def read(value: object) -> str:
        return one_of("weight_dtype", dtype_name(value), ("input", "float32"))

    return str(options.take("weight_dtype", "input", read))


def resolved(choice: str, input_dtype: DType) -> DType:
    return input_dtype if choice == "input" else FLOAT_DTYPES[choice]


def rounded_text(formula: str, choice: str) -> str:
    return formula if choice == "float32" else f"round({formula}, to the {choice} type)"


def norm_from(options: Options, centred: bool, forward: bool) -> Norm:
    def read_chain(value: object) -> int | None:
        return None if value is None else whole_number("chain", value, 1)

    return Norm(
        centred=centred,
        zero_centered_gamma=options.flag("zero_centered_gamma"),
        chain=options.take("chain", None, read_chain),
        eps=options.take("eps", Norm.eps, _read_eps) if forward else Norm.eps,
        math=math_option(options) if forward else Norm.math,
    )


def _read_eps(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2.0**127:
        raise InputError(f"eps is {value!r}; give a finite number of 0 or more, such as 1e-6.")
    return float(value)
