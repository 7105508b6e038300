"""The kinds of question that are put to a kernel."""

from collections.abc import Sequence

from bitparity.reference.base.errors import InputError, one_of

CHECKS = {
    "values": "random inputs that know about blocks",
    "boundaries": "ties after scaling, scale steps, saturation",
    "tiny": "zero blocks, -0, subnormals, the lowest scales",
    "nonfinite": "NaN and infinities",
    "exhaustive": "every 8- and 16-bit input; every float32 in higher profiles",
    "shapes": "empty, one row, tails, tile edges, experts",
    "sizes": "production widths and batches, on ordinary and hard values",
    "strides": "transposed, sliced and misaligned views",
    "memory": "poisoned outputs, guard bands, reads past an input",
    "repeat": "the same bits every time, and in any batch",
    "streams": "a side stream, and graph replay (GPU)",
    "large": "past 2**31 elements (GPU, from the standard profile)",
    "tensors": "your own safetensors files or model",
}


def check_names(argument: str, value: object) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence):
        raise InputError(f"{argument} is {value!r}; give a list of checks.")
    return tuple(one_of("check", name, CHECKS) for name in names)
