"""The options of the fused kernels, as template arguments."""

from dataclasses import dataclass

import torch

from bitparity.device.codegen.declarations import cpp_bool, format_type
from bitparity.device.runtime.tensors import per_expert
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.formats.table import get_format

# A launcher fills in the input's type.
_TYPES = {"input": "{0}", "float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}
_MOMENTS = ("before_rounding", "after_rounding")


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """Where a fused kernel rounds and approximates. The fields are its contract's options."""

    math: str = "libm"
    factor_dtype: str = "float32"
    intermediate_dtype: str = "float32"
    amax_taken: str = "after_rounding"
    dbias_taken: str = "before_rounding"

    @property
    def math_type(self) -> str:
        return f"Math::{one_of('math', self.math, ('libm', 'approx'))}"

    @property
    def roundings_type(self) -> str:
        types = ("factor_dtype", "intermediate_dtype")
        arguments = [_TYPES[one_of(name, getattr(self, name), _TYPES)] for name in types] + [
            cpp_bool(one_of(name, getattr(self, name), _MOMENTS) == "after_rounding")
            for name in ("amax_taken", "dbias_taken")
        ]
        return f"Roundings<{', '.join(arguments)}>"


IN_FLOAT32 = Arithmetic()


def fp8_type(format: object) -> str:
    chosen = get_format(format)
    if chosen.bits != 8 or chosen.kind != "float":
        raise InputError(f"format is {chosen.name!r}; use an FP8 format, such as 'e4m3fn'.")
    return format_type(chosen)


def scaling_state(
    scale: torch.Tensor | float, amax: torch.Tensor | float, like: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The scale, a copy of the running amax for the kernel to update, and room for `1 / scale`."""
    new_amax = per_expert("amax", amax, like).reshape(()).clone()
    return per_expert("scale", scale, like), new_amax, torch.empty_like(new_amax)
