"""Every mechanical edit of a torch kernel's text: a constant, an operator, a cast or an index."""

import ast
import inspect
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch

from mutation.mutant import Mutant

_STATEMENTS = ast.Assign | ast.Expr | ast.Return
_FACTORS = (2, 0.5, 10, 0.1, 1.03, 0.9, 240 / 448)
_OPERATORS = {
    ast.Add: (ast.Sub, ast.Mult),
    ast.Sub: (ast.Add,),
    ast.Mult: (ast.Div, ast.Add),
    ast.Div: (ast.Mult,),
    ast.RShift: (ast.LShift,),
    ast.FloorDiv: (ast.Mod,),
    ast.Mod: (ast.FloorDiv,),
    ast.BitAnd: (ast.BitOr,),
}
_COMPARISONS = {ast.Gt: (ast.GtE, ast.Lt), ast.GtE: (ast.Gt, ast.Lt), ast.Eq: (ast.NotEq, ast.GtE)}
_METHODS = {
    "amax": ("amin", "mean"),
    "amin": ("amax",),
    "mean": ("sum",),
    "sum": ("mean",),
    "round": ("floor", "ceil", "trunc"),
    "exp": ("exp2",),
    "exp2": ("exp",),
    "sqrt": ("rsqrt",),
    "rsqrt": ("sqrt", "reciprocal"),
    "sigmoid": ("tanh",),
    "tanh": ("sigmoid",),
    "maximum": ("minimum",),
}
_DROPPED = ("abs", "clamp", "round", "reciprocal", "pow", "sqrt", "tanh", "sigmoid")
_REDUCTIONS = ("amax", "amin", "mean", "sum")


def _on_floats(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Any], Any]:
    return lambda v: change(v) if getattr(v, "dtype", None) == torch.float32 else v


def _on_arrays(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Any], Any]:
    return lambda v: change(v) if getattr(v, "ndim", 0) else v


# What an edit may wrap around a value, and the kind of edit that makes it.
WRAPPERS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "through_bfloat16": ("cast", _on_floats(lambda v: v.bfloat16().float())),
    "through_float16": ("cast", _on_floats(lambda v: v.half().float())),
    "cut_to_bfloat16": ("cast", _on_floats(lambda v: (v.view(torch.int32) & -65536).view(v.dtype))),
    "next_column": ("index", _on_arrays(lambda v: v.roll(-1, -1))),
    "previous_row": ("index", _on_arrays(lambda v: v.roll(1, 0))),
    "first_row": ("index", _on_arrays(lambda v: v[:1].expand_as(v))),
}


def mutants_of(kernel: Callable[..., Any], is_editable: Callable[[str], bool]) -> Iterator[Mutant]:
    source, first = inspect.getsourcelines(kernel)
    tree = ast.parse("".join(source))
    made: dict[str, int | None] = dict.fromkeys(inspect.signature(kernel).parameters)
    statements = [each for each in ast.walk(tree) if isinstance(each, _STATEMENTS)]
    for statement in sorted(statements, key=lambda each: each.lineno):
        line, seen = statement.lineno + first - 1, {ast.unparse(statement)}
        parts = list(ast.walk(statement))
        for part in parts if is_editable(source[line - first]) else ():
            for kind, other in _edits(part, set(made)):
                after = ast.unparse(_replaced(statement, part, other))
                if after not in seen:
                    seen.add(after)
                    variable = _variable_in(part) if kind in ("cast", "index") else ""
                    build = partial(_built, kernel, tree, part, other)
                    yield Mutant(kind, after, line, build, variable, made.get(variable))
        for part in parts:
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                made[part.id] = line


def _replaced(node: Any, old: ast.AST, new: ast.AST) -> Any:
    """A copy of the tree with `new` for `old`."""
    return deepcopy(node, {id(old): new})


def _built(kernel: Callable[..., Any], tree: ast.Module, old: ast.AST, new: ast.AST) -> Any:
    names = {**kernel.__globals__, **{name: each[1] for name, each in WRAPPERS.items()}}
    exec(compile(ast.unparse(_replaced(tree, old, new)), "mutant", "exec"), names)
    return names[kernel.__name__]


def _variable_in(part: ast.AST) -> str:
    """Its name, if the part is a variable or one that is only widened."""
    text = ast.unparse(part).removesuffix(".float()")
    return text if text.isidentifier() else ""


def _edits(part: ast.AST, variables: set[str]) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(part, ast.Constant) and type(part.value) is float:
        numbers = [float(f"{part.value * factor:.4g}") for factor in _FACTORS]
        yield from (
            ("constant", ast.Constant(each)) for each in [*numbers, part.value - 1, part.value + 1]
        )
    if isinstance(part, ast.Constant) and type(part.value) is int:
        numbers = (part.value + 1, part.value - 1, 2 * part.value, part.value // 2)
        yield from (("constant", ast.Constant(each)) for each in numbers)
    if isinstance(part, ast.BinOp):
        for operator in _OPERATORS.get(type(part.op), ()):
            yield "operator", ast.BinOp(part.left, operator(), part.right)
        if isinstance(part.op, ast.Sub | ast.Div):
            yield "operator", ast.BinOp(part.right, part.op, part.left)
        yield from (("operator", each) for each in (part.left, part.right))
    if isinstance(part, ast.Compare):
        for comparison in _COMPARISONS.get(type(part.ops[0]), ()):
            yield "operator", ast.Compare(part.left, [comparison()], part.comparators)
    if isinstance(part, ast.Call) and isinstance(part.func, ast.Attribute):
        yield from _call_edits(part, part.func)
    is_variable = (
        isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load) and part.id in variables
    )
    for name, (kind, _) in WRAPPERS.items():
        if is_variable or (kind == "cast" and isinstance(part, ast.BinOp | ast.Call)):
            yield kind, ast.Call(ast.Name(name, ast.Load()), [part], [])


def _call_edits(call: ast.Call, method: ast.Attribute) -> Iterator[tuple[str, ast.AST]]:
    def calling(subject: ast.expr, name: str) -> ast.Call:
        return ast.Call(ast.Attribute(subject, name, ast.Load()), call.args, call.keywords)

    yield from (("operator", calling(method.value, each)) for each in _METHODS.get(method.attr, ()))
    if method.attr in _DROPPED:
        yield "operator", call.args[0] if ast.unparse(method.value) == "torch" else method.value
    if method.attr in _REDUCTIONS:
        for part in (":-1", "1:", "::2"):
            fewer = ast.parse(f"({ast.unparse(method.value)})[..., {part}]", mode="eval").body
            yield "index", calling(fewer, method.attr)
