"""`bitparity new`: a kernel's outline, to be filled in."""

import json
import re
from collections.abc import Sequence

from bitparity.conformance.contracts.base import Contract
from bitparity.conformance.contracts.catalogue import get_contract
from bitparity.conformance.key_values import parse_settings
from bitparity.reports.text import options_text


def stub(name: str, settings: Sequence[str], cuda: bool) -> str:
    contract = get_contract(name, parse_settings(settings))
    function = re.sub(r"\W", "_", contract.name)
    return _cuda_stub(contract, function) if cuda else _python_stub(contract, function)


def _python_stub(contract: Contract, function: str) -> str:
    claim = ", ".join(filter(None, [f'"{contract.name}"', options_text(dict(contract.options))]))
    lines = [
        "from bitparity.conformance import implements",
        "",
        "",
        f'@implements({claim}, device="cpu")',
        f"def {function}({', '.join(port.name for port in contract.input_ports)}):",
        f'    """{contract.signature()}, on torch tensors.',
        "",
        *(f"    {line}" for line in contract.describe_ports()),
        "",
        f"    `bitparity explain {contract.name}` gives the arithmetic.",
        '    """',
        "    raise NotImplementedError",
    ]
    return "\n".join(lines) + "\n"


def _cuda_stub(contract: Contract, function: str) -> str:
    inputs = [port for port in contract.input_ports if port.name != "shape"]
    taken = [port.name for port in inputs]
    names = [
        *taken,
        *(f"{p.name}_out" if p.name in taken else p.name for p in contract.output_ports),
    ]
    types = [
        "T"
        if port.name in ("x", "values")
        else "float"
        if "float32" in port.description
        else "int32_t"
        if "int32" in port.description
        else "uint8_t"
        for port in (*inputs, *contract.output_ports)
    ]
    parameters = [
        f"{'const ' if i < len(inputs) else ''}{t}* {n}"
        for i, (t, n) in enumerate(zip(types, names, strict=True))
    ]
    sizes = (
        ["experts"] * contract.experts + ["rows", "cols"] if not contract.elementwise else ["numel"]
    )
    settings = {"contract": contract.name, **contract.options}
    lines = [
        *(f"// {line}" for line in contract.describe_ports()),
        "",
        *(f"// bitparity: {key} = {json.dumps(value)}" for key, value in settings.items()),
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
