"""python docs/write_api.py > docs/api.md

The names are each module's `__all__`. Their signatures and descriptions come from the code.
"""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

INTRODUCTION = """\
# Python API

These names, the [command line](running.md) and the [names of contracts](catalogue.md) keep working
from release to release. Anything else may change. `python docs/write_api.py` writes this page from
the code, so `help()` shows the same text."""

MODULES = {
    "bitparity.conformance": "[Checking a kernel](check-your-kernel.md)",
    "bitparity.conformance.strategies": "Inputs for your own Hypothesis tests",
    "bitparity.conformance.policy": "[Precision policies](policies.md) on a torch model",
    "bitparity.reference": "[The NumPy reference](reference.md)",
    "bitparity.device": "bitparity's own CUDA kernels, on torch tensors",
    "bitparity.reports": "[The record of a run](ci.md#the-record)",
}
# The public members of a class or a submodule. The rest of theirs serve bitparity itself.
MEMBERS = {
    "Verdict": "passed",
    "LiveCheck": "verdict",
    "Policy": "load applied step log_stats fp8_gemm_enabled modify_tensor_enabled modify_tensor "
    "inspect_tensor_enabled inspect_tensor inspect_tensor_postquantize_enabled "
    "inspect_tensor_postquantize",
    "QuantizedTensor": "dequantize",
    "Quantizer": "__call__ step",
    "TensorStats": "update merge result",
    "Record": "passed",
    "Result": "failed",
    "double_quantization": "quantize_scales with_nested_scales",
    "gptq": "dequantize sort_by_group",
    "graphcore": "cast decode amax_scale mse_scale",
    "te": "current_scale DelayedScaling",
    "te.DelayedScaling": "start observed updated",
    "trtllm": "float_to_e2m1_and_ufp8sf_scale half_to_e2m1_and_ufp8sf_scale "
    "e2m1_and_ufp8sf_scale_to_float e2m1_and_ufp8sf_scale_to_float_v2 block_scale_interleave "
    "block_scale_interleave_reverse",
}


def public_names(module: str) -> Iterator[tuple[str, Any]]:
    """Each name within the module, such as `te.DelayedScaling.start`, and what it stands for."""

    def with_members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        yield name, value
        for member in MEMBERS.get(name, "").split():
            yield from with_members(f"{name}.{member}", getattr(value, member))

    loaded = importlib.import_module(module)
    for name in sorted(loaded.__all__, key=lambda name: (name[0].isupper(), name)):
        yield from with_members(name, getattr(loaded, name))


def _annotations(value: Any) -> dict[str, str]:
    """As the source spells them, since an alias such as ArrayLike expands to several lines."""
    if inspect.isclass(value) and "__annotations__" not in vars(value):
        value = value.__init__
    node = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    if isinstance(node, ast.ClassDef):
        fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        return {each.target.id: ast.unparse(each.annotation) for each in fields}
    arguments = [each for each in ast.walk(node.args) if isinstance(each, ast.arg)]
    found = {each.arg: ast.unparse(each.annotation) for each in arguments if each.annotation}
    return found if node.name == "__init__" else found | {"return": ast.unparse(node.returns)}


def _signature(name: str, value: Any) -> str:
    written, parts = _annotations(value), []
    for each in inspect.signature(value).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(part[0] == "*" for part in parts):
            parts.append("*")
        text = str(each.replace(annotation=each.empty, default=each.empty))
        if each.name in written:
            text += f": {written[each.name]}"
        if each.default is not each.empty:
            text += f"{' = ' if each.name in written else '='}{each.default!r}"
        if each.name != "self":
            parts.append(text.replace("'", '"'))
    returned = f" -> {written['return']}" if "return" in written else ""
    line = f"{name}({', '.join(parts)}){returned}"
    if len(line) > 88:
        line = "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){returned}"])
    return f"<!-- not run: a signature -->\n```python\n{line}\n```"


def _description(name: str, value: Any) -> str:
    """The docstring as Markdown. A heading over indented `name: text` lines becomes a table."""
    if not (text := inspect.getdoc(value)):
        raise LookupError(f"{name} is public, and has no docstring")

    def table(section: re.Match[str]) -> str:
        rows = re.findall(r"^    (\w+): (.*)", re.sub(r"\n {8}", " ", section[2]), re.MULTILINE)
        lines = [f"| {section[1]} | Meaning |", "|---|---|"]
        return "\n".join([*lines, *(f"| `{key}` | {meaning} |" for key, meaning in rows)])

    text = re.sub(r"^(\w.*):((?:\n    .*)+)", table, text, flags=re.MULTILINE)
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", text)


def page() -> Iterator[str]:
    yield INTRODUCTION
    rows = [f"| [`{name}`](#{name.replace('.', '')}) | {use} |" for name, use in MODULES.items()]
    yield "\n".join(["| Module | For |", "|---|---|", *rows])
    for module in MODULES:
        yield f"## {module}"
        for name, value in public_names(module):
            yield f"{'####' if '.' in name else '###'} `{module.rpartition('.')[2]}.{name}`"
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            if callable(value) and not is_error:
                yield _signature(name.rpartition(".")[2], value)
            yield _description(name, value)


if __name__ == "__main__":
    print(*page(), sep="\n\n")
