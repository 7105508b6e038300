"""The lines of the caches, of attention and of the mixtures of experts."""

from collections.abc import Iterator

import numpy as np

from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Part, torch_lines, torch_parts
from bitparity.conformance.ops.attention.batch import Batch
from bitparity.conformance.ops.attention.contract import PagedAttention
from bitparity.conformance.ops.cache.base import CacheContract
from bitparity.conformance.ops.cache.read import Read
from bitparity.conformance.ops.cache.write import Write
from bitparity.conformance.ops.moe.assignments import experts_in
from bitparity.conformance.ops.moe.combine import Combine, counts
from bitparity.conformance.ops.moe.layer import Layer
from bitparity.conformance.ops.moe.route import Route
from bitparity.conformance.ops.torch_lines.words import ACTIVATED, cast, values_in
from bitparity.reference.base.arrays import Array
from bitparity.reference.moe.table import ACTIVATIONS

_GATE_AND_UP = {
    "gate_first": "gate, up = gate_up.chunk(2, -1)",
    "up_first": "up, gate = gate_up.chunk(2, -1)",
    "interleaved": "gate, up = gate_up[..., 0::2], gate_up[..., 1::2]",
}


def _given_scales(contract: CacheContract, inputs: Inputs) -> Inputs:
    return {name: inputs[name].reshape(-1, 1) for name in contract.scheme.given_scales}


@torch_parts.register
def _tokens_to_write(contract: Write, inputs: Inputs) -> Iterator[Part]:
    (tokens,) = np.nonzero(contract.signature.is_token(inputs["slots"]))
    heads, values = contract.signature.geometry(inputs).heads, _given_scales(contract, inputs)
    for name in (field.name for field in contract.layout.values):
        values[name] = inputs[name][tokens].reshape(len(tokens), heads, inputs[name].shape[-1])
    if contract.options.rope:
        angles = inputs["cos_sin"][inputs["positions"][tokens], None].astype(np.float32)
        values["cos"], values["sin"] = np.split(angles, 2, -1)
    yield Part((tokens,), values)


def _turned(contract: Write, name: str) -> list[str]:
    width = contract.options.rotary_dim
    turned, rest = (
        (f"{name}[..., :{width}]", f"{name}[..., {width}:].float()") if width else (name, "")
    )
    if contract.options.rope == "neox":
        pairs, joined = "chunk(2, -1)", "torch.cat([first, second], -1)"
    else:
        pairs = "unflatten(-1, (-1, 2)).unbind(-1)"
        joined = "torch.stack([first, second], -1).flatten(-2)"
    joined = f"torch.cat([{joined}, {rest}], -1)" if rest else joined
    is_rounded = (contract.rope_rounding or contract.options.rope_rounding) == "result"
    return [
        f"a, b = {turned}.float().{pairs}",
        "first = a * cos - b * sin",
        "second = b * cos + a * sin",
        f"{name} = {joined}{f'.to({name}.dtype)' * is_rounded}",
    ]


@torch_lines.register
def _of_write(contract: Write) -> list[str]:
    scheme = contract.scheme
    lines = _turned(contract, scheme.rotated.name) if contract.options.rope else []
    for field in contract.layout.values:
        name, scale = field.name, scheme.given_scale(field)
        if stored := contract.layout.scales_of(field):
            top, block = float(field.format.max_value), stored.block or -1
            lines += [
                f"{name} = {name}.float().unflatten(-1, {(-1, block) if block > 0 else (1, -1)})",
                f"written_{stored.name} = {name}.abs().amax(-1, keepdim=True) / {top}",
            ]
            scale = f"written_{stored.name}"
        lines += [
            f"scaled_{name} = {name}.float(){f' / {scale}' if scale else ''}",
            f"written_{name} = {cast(f'scaled_{name}', field.format)}",
        ]
    return lines


@torch_parts.register
def _tokens_to_read(contract: Read, inputs: Inputs) -> Iterator[Part]:
    (tokens,) = np.nonzero(contract.signature.is_token(inputs["slots"]))
    cache, values = contract.cache(inputs), _given_scales(contract, inputs)
    for field in contract.layout.fields:
        stored = values_of(field.format, cache.read(field.name, inputs["slots"][tokens]))
        values[field.name] = stored.astype(np.float32).repeat(field.block or 1, -1)
    yield Part((tokens,), values)


@torch_lines.register
def _of_read(contract: Read) -> list[str]:
    lines = []
    for field in contract.layout.values:
        stored, given = contract.layout.scales_of(field), contract.scheme.given_scale(field)
        factors = [field.name, *([stored.name] if stored else []), *([given] if given else [])]
        lines.append(
            f"{field.name}_out = ({' * '.join(factors)}).to(torch.{contract.options.out_dtype})"
        )
    return lines


@torch_parts.register
def _sequences(contract: PagedAttention, inputs: Inputs) -> Iterator[Part]:
    """Each has its own tokens of q, k and v, which are all [tokens, heads, channels]."""
    batch = Batch(contract.options, inputs)

    def by_token(array: Array) -> Array:
        return array.swapaxes(0, 1).astype(np.float32, order="C")

    for sequence in (each for each in batch.with_queries() if batch.requests[each].keys):
        own, request = batch.attention(sequence), batch.requests[sequence]
        values = {
            "q": batch.by_query(own.q.values).astype(np.float32),
            "k": by_token(own.k.numbers),
            "v": by_token(own.v.numbers),
            "k_scale": by_token(own.k.scales),
            "v_scale": by_token(own.v.scales),
            "kv_head": np.arange(batch.heads) // batch.group,
            "softmax_scale": np.asarray(own.scale, np.float32),
            "query_position": request.positions[:, None],
            "key_position": np.arange(request.keys),
        }
        yield Part((batch.tokens(sequence),), values)


@torch_lines.register
def _of_attention(contract: PagedAttention) -> list[str]:
    options = contract.options
    hidden = ["(key_position > query_position)"] * options.causal
    hidden += [f"(key_position <= query_position - {options.window})"] * bool(options.window)
    lines = [
        "keys = k * k_scale",
        "values = v * v_scale",
        "dots = torch.bmm(q.transpose(0, 1), keys[:, kv_head].permute(1, 2, 0))",
        "scores = dots * softmax_scale",
    ]
    if options.softcap:
        lines.append(f"scores = {options.softcap} * torch.tanh(scores / {options.softcap})")
    if hidden:
        lines += [f"mask = {' | '.join(hidden)}", "scores = scores.masked_fill(mask, -torch.inf)"]
    return [
        *lines,
        "weights = torch.exp(scores - scores.amax(-1, keepdim=True))",
        "shares = weights / weights.sum(-1, keepdim=True)",
        "out = torch.bmm(shares, values[:, kv_head].transpose(0, 1)).transpose(0, 1)",
    ]


@torch_lines.register
def _of_route(contract: Route) -> list[str]:
    own = contract.options
    shares = "chosen / chosen.sum(-1, keepdim=True)" if own.renormalize else "chosen"
    factor = f" * {own.scaling_factor}" if own.scaling_factor != 1 else ""
    return [
        f"scores = logits.float().{'softmax(-1)' if own.scoring == 'softmax' else 'sigmoid()'}",
        f"keys = scores{' + bias' * own.bias}",
        f"topk_ids = keys.argsort(dim=-1, descending=True, stable=True)[:, :{own.top_k}]",
        "chosen = scores.gather(-1, topk_ids)",
        f"topk_weights = {shares}{factor}",
    ]


@torch_parts.register
def _pairs_that_count(contract: Combine, inputs: Inputs) -> Iterator[Part]:
    rows = inputs["rows"].copy()
    rows[~counts(inputs)] = 0
    yield Part((), values_in(contract, inputs) | {"rows": rows})


@torch_lines.register
def _of_combine(contract: Combine) -> list[str]:
    return [
        f"weighted = rows.float(){' * topk_weights.unsqueeze(-1)' * contract.options.weighted}",
        "out = weighted.sum(1).to(rows.dtype)",
    ]


@torch_parts.register
def _every_expert(contract: Layer, inputs: Inputs) -> Iterator[Part]:
    """A token goes through every expert, with a weight of zero for those that it has not chosen."""
    is_chosen = experts_in(inputs) == np.arange(len(inputs["w2"]))[:, None, None]
    weights = (inputs["topk_weights"] * is_chosen).sum(-1, keepdims=True)
    yield Part((), values_in(contract, inputs) | {"topk_weights": weights})


@torch_lines.register
def _of_layer(contract: Layer) -> list[str]:
    own, activation = contract.options, ACTIVATIONS[contract.options.activation]
    if contract.scaling or own.weight_on != "output" or activation.up_offset:
        return []
    first, second = (f" + {name}.float().unsqueeze(1)" * own.bias for name in ("b13", "b2"))
    return [
        f"gate_up = x.float() @ w13.float().transpose(1, 2){first}",
        _GATE_AND_UP[own.gate_up],
        f"h = {ACTIVATED[activation.function].format('gate')} * up",
        f"rows = h @ w2.float().transpose(1, 2){second}",
        "weighted = rows * topk_weights",
        "out = weighted.sum(0).to(x.dtype)",
    ]
