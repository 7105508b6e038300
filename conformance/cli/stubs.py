"""`bitparity new`: a kernel's outline, to be filled in."""

import json
import re
from collections.abc import Sequence

import numpy as np

from bitparity.conformance.adapters.key_values import parse_keywords
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.options import VALUE_DTYPES
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.reference.base.arrays import FLOAT_DTYPES, DType
from bitparity.reports.views.text import options_text


def stub(name: str, keywords: Sequence[str], cuda: bool) -> str:
    contract = get_contract(name, parse_keywords(keywords))
    function = re.sub(r"\W", "_", contract.name)
    return _cuda_stub(contract, function) if cuda else _python_stub(contract, function)


def _python_stub(contract: Contract, function: str) -> str:
    claim = ", ".join(
        filter(None, [f'"{contract.name}"', options_text(contract.options.changed())])
    )
    lines = [
        "from bitparity.conformance import implements",
        "",
        "",
        f'@implements({claim}, device="cpu")',
        f"def {function}({', '.join(contract.signature.input_names)}):",
        f'    """{str(contract.signature)}, on torch tensors.',
        "",
        *(f"    {line}" for line in contract.signature.describe_ports()),
        "",
        f"    `bitparity explain {contract.name}` gives the arithmetic.",
        '    """',
        "    raise NotImplementedError",
    ]
    return "\n".join(lines) + "\n"


def _cuda_stub(contract: Contract, function: str) -> str:
    inputs = [port.name for port in contract.signature.inputs if port.name != "shape"]
    names = [
        n for n in contract.signature.cuda_names(contract.signature.output_names) if n != "shape"
    ]
    types = _types(contract)
    parameters = [
        f"{'const ' if i < len(inputs) else ''}{t}* {n}"
        for i, (t, n) in enumerate(zip(types, names, strict=True))
    ]
    sizes = (
        ["numel"]
        if contract.signature.any_rank
        else [*["experts"] * contract.signature.experts, *contract.signature.multiples]
    )
    annotated = {"contract": contract.name, **contract.options.changed()}
    lines = [
        *(f"// {line}" for line in contract.signature.describe_ports()),
        "",
        *(f"// bitparity: {key} = {json.dumps(value)}" for key, value in annotated.items()),
        (
            f'// bitparity: launch = "{function}<T><<<ceil_div(numel, 256), '
            f'256>>>({", ".join(names + sizes)})"'
        ),
        "template <class T>",
        (
            f"__global__ void "
            f"{function}({', '.join([*parameters, *(f'int64_t {size}' for size in sizes)])}) {{"
        ),
        f"  // `bitparity explain {contract.name}` gives the arithmetic.",
        "}",
    ]
    return "\n".join(lines) + "\n"


def _types(contract: Contract) -> list[str]:
    """`T` is the type of the values. Any other float narrower than float32 is given as its bits."""
    one, other = (_dtypes(contract, FLOAT_DTYPES[name]) for name in ("float16", "bfloat16"))
    is_t = [first != second for first, second in zip(one, other, strict=True)]
    result = one[-len(contract.signature.outputs)]
    if isinstance(contract, Gemm):
        is_t = [dtype == result and dtype.name in VALUE_DTYPES for dtype in one]
    elif contract.signature.outputs[0].name == "values":
        is_t[-1] = True

    def spelt(dtype: DType) -> str:
        unsigned = "" if dtype.kind == "i" else "u"
        return "float" if dtype == np.float32 else f"{unsigned}int{8 * dtype.itemsize}_t"

    return ["T" if follows else spelt(dtype) for dtype, follows in zip(one, is_t, strict=True)]


def _dtypes(contract: Contract, values: DType) -> list[DType]:
    """Of the arrays that a kernel takes, and then of those that it gives."""
    inputs = contract.ordinary(tuple(contract.signature.dims.values()), values)
    given = [
        each.dtype for each in contract.signature.arguments(inputs) if not isinstance(each, tuple)
    ]
    stored = contract.signature.storage(inputs)
    return [*given, *(stored[port.name].dtype for port in contract.signature.outputs)]
