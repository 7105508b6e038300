"""The signature of `attention/paged`, whose sizes are in its tables as well as in its shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import FLOAT32, INT32, Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.ops.attention.batch import Batch, activations_of
from bitparity.conformance.ops.attention.options import AttentionOptions
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, Shape, ceil_div
from bitparity.reference.base.errors import InputError
from bitparity.reference.caches import batches
from bitparity.reference.caches.table import ROPE_DIM, cache_layout
from bitparity.reference.formats.table import Format, get_format

# `queries` and `keys` are the most that any sequence has. `group` is heads / kv_heads.
DIMS = ("sequences", "queries", "keys", "kv_heads", "group", "head_dim", "page_size")
# In a made batch, all sequences but the longest have at most so many queries.
OTHERS_QUERIES = 40
_LISTS = ("page_starts", "pages", "last_page_lengths")


@dataclass(frozen=True)
class _Described(Port):
    """It is passed in its format's own dtype, and its axes are words."""

    def describe(self) -> str:
        shape = f"[{', '.join(self.dims)}]" if self.dims else "0-d"
        dtype = self.format.dtype if self.format else "float16 or bfloat16"
        return ", ".join(filter(None, (f"{dtype} {shape}", self.note)))


def _port(name: str, axes: str, format: Format | None, note: str = "") -> Port:
    return _Described(name, tuple(filter(None, axes.strip("[]").split(", "))), format, note)


@dataclass(frozen=True, kw_only=True, eq=False)
class PagedSignature(Signature):
    """The logical inputs are the arguments, except that they always have a block table."""

    options: AttentionOptions

    @staticmethod
    def of(options: AttentionOptions) -> "PagedSignature":
        layout = options.cache_layout(FLOAT_DTYPES["bfloat16"])
        is_fp8, rope = options.q_format != "input", f" + {ROPE_DIM}" * options.is_mla
        q_format = get_format(options.q_format) if is_fp8 else None
        data = [_port("q", f"tokens, heads, head_dim{rope}", q_format, "heads = kv_heads * group")]
        for buffer in layout.buffers:
            format = None if options.format == "input" else layout.format_of(buffer)
            data.append(
                _port(buffer.name, layout.describe(buffer).replace("heads", "kv_heads"), format)
            )
        table = _port(
            "block_table", "sequences, most pages", INT32, "each sequence's pages in turn"
        )
        starts = _port("query_starts", "sequences + 1", INT32, "where its queries begin in q")
        lengths = _port("kv_lengths", "sequences", INT32, "its keys, the queries' own among them")
        lists = (
            _port(_LISTS[0], "sequences + 1", INT32, "where each sequence begins in pages"),
            _port(_LISTS[1], "used pages", INT32),
            _port(_LISTS[2], "sequences", INT32, "from 1 to page_size"),
        )
        each = "kv_heads" if options.scales == "head" else ""
        names = ("q_scale", *options.scale_names) if is_fp8 else options.scale_names
        rest = [_port(name, each, FLOAT32, "it multiplies what is stored") for name in names]
        rest.append(_port("softmax_scale", "", FLOAT32))
        if options.sinks:
            rest.append(_port("sinks", "heads", FLOAT32, "logits that are not scaled"))
        out_format = get_format(options.out_dtype) if is_fp8 else None
        outputs = [_port("out", "tokens, heads, head_dim", out_format)]
        if options.lse:
            outputs.append(
                _port("lse", "tokens, heads", FLOAT32, f"{options.lse} of the weights' sum")
            )
        tables = (*lists, starts) if options.page_lists == "indptr" else (table, starts, lengths)
        return PagedSignature(
            dims=dict.fromkeys(DIMS, 1) | {"head_dim": cache_layout(options.layout).head_dim or 16},
            inputs=(*data, *tables, *rest),
            parts=(*data, table, starts, lengths, *rest),
            outputs=tuple(outputs),
            dtypes=options.dtypes,
            operands=0,
            large_input=layout.buffers[0].name,
            options=options,
        )

    def shape_of(self, inputs: Inputs) -> Shape:
        batch, lengths = Batch(self.options, inputs), inputs["kv_lengths"]
        most = (int(each.max(initial=0)) for each in (np.diff(batch.starts), lengths))
        _, page_size, kv_heads, head_dim = batch.geometry
        return len(lengths), *most, kv_heads, batch.group, head_dim, page_size

    def elements_in(self, shape: Shape) -> int:
        """Of `q` or of the longest sequence's keys."""
        sequences, queries, keys, kv_heads, group, head_dim, _ = shape
        tokens = queries + max(sequences - 1, 0) * min(queries, OTHERS_QUERIES)
        return max(tokens * group, keys) * kv_heads * head_dim

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        batch, rows = Batch(self.options, inputs), inputs["q"].shape[:2]
        out = get_format(batch.activations), (*rows, batch.geometry.head_dim)
        formats = {"out": out, "lse": (FLOAT32, rows)}
        return {name: Storage(*formats[name], of_values=True) for name in self.output_names}

    def launch_sizes(self, arguments: Mapping[str, Any]) -> dict[str, int]:
        """Only shapes are read, so `queries` and `keys` are the most that there is room for."""
        shapes = {name: tuple(getattr(each, "shape", ())) for name, each in arguments.items()}
        geometry = self.options.cache_layout(FLOAT_DTYPES["bfloat16"]).geometry_of(shapes)
        tokens, heads, _ = shapes["q"]
        _, page_size, kv_heads, head_dim = geometry
        keys = (shapes.get("block_table") or shapes["pages"])[-1] * page_size
        sequences = shapes["query_starts"][0] - 1
        sizes = sequences, tokens, keys, kv_heads, heads // kv_heads, head_dim, page_size
        return dict(zip(DIMS, sizes, strict=True))

    def repeat_axis(self, name: str) -> int | None:
        """Only the cache is repeated past 2**31 elements, and its last pages are read."""
        dims = self.port(name).dims
        return dims.index("pages") if "pages" in dims else None

    def index_step(self, name: str, inputs: Inputs) -> int:
        return Batch(self.options, inputs).geometry.pages if name in ("block_table", "pages") else 0

    def work_in(self, shape: Shape) -> int:
        sequences, queries, keys, kv_heads, group, head_dim, _ = shape
        return (queries + sequences) * keys * kv_heads * group * head_dim

    def steps(self, shape: Shape) -> Shape:
        """The cache is never cut, since a fault may depend on where a page lies."""
        _, _, _, kv_heads, _, head_dim, page_size = shape
        return 1, 1, page_size, kv_heads, 1, head_dim, page_size

    def cropped(self, inputs: Inputs, dim: int, part: slice) -> Inputs:
        """A query keeps its position where it can."""
        start, stop, _ = part.indices(self.shape_of(inputs)[dim])
        batch, result = Batch(self.options, inputs), dict(inputs)
        table, lengths = inputs["block_table"], inputs["kv_lengths"]
        firsts, ends = batch.starts[:-1], batch.starts[1:]
        page_size = batch.geometry.page_size
        if DIMS[dim] == "sequences":
            table, lengths, firsts, ends = (a[start:stop] for a in (table, lengths, firsts, ends))
        elif DIMS[dim] == "queries":
            kept_ends = np.minimum(ends, firsts + stop)
            lengths = np.maximum(lengths - (ends - kept_ends) * self.options.causal, 0)
            firsts, ends = np.maximum(np.minimum(firsts + start, kept_ends - 1), firsts), kept_ends
        elif DIMS[dim] == "keys":
            table, lengths = table[:, start // page_size :], lengths.clip(start, stop) - start
            firsts = np.maximum(firsts, ends - lengths)
            table, lengths, firsts, ends = (a[lengths > 0] for a in (table, lengths, firsts, ends))
        elif DIMS[dim] == "group":
            heads = np.arange(batch.heads).reshape(-1, batch.group)[:, start:stop].ravel()
            result["q"] = inputs["q"][:, heads]
            result |= {"sinks": inputs["sinks"][heads]} if self.options.sinks else {}
        tokens = [token for pair in zip(firsts, ends, strict=True) for token in range(*pair)]
        return result | {
            "q": np.ascontiguousarray(result["q"][tokens]),
            "block_table": table[:, : ceil_div(int(lengths.max(initial=0)), page_size)].copy(),
            "query_starts": np.append(0, np.cumsum(ends - firsts)).astype(np.int32),
            "kv_lengths": lengths.astype(np.int32),
        }

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        if self.options.page_lists == "indptr":
            page_size = Batch(self.options, inputs).geometry.page_size
            lists = batches.lists_of(inputs["block_table"], inputs["kv_lengths"], page_size)
            inputs = inputs | dict(zip(_LISTS, lists, strict=True))
        return tuple(inputs[name] for name in self.input_names)

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        given = {name: np.asarray(each) for name, each in self.by_name(arguments).items()}
        q = given["q"]
        if self.takes_values and q.dtype.name not in self.dtypes:
            hint = "; for FP8, pass q_format" if q.itemsize == 1 else ""
            raise WrongSignature(f"q has dtype {q.dtype}, not {' or '.join(self.dtypes)}{hint}")
        inputs = {port.name: _in_its_dtype(port, given[port.name], q) for port in self.inputs}
        try:
            return self._with_tables(inputs)
        except InputError as error:
            raise WrongSignature(str(error).removesuffix(".")) from None

    def _with_tables(self, inputs: Inputs) -> Inputs:
        """The logical inputs, if the arguments' sizes and tables agree."""
        options, q, starts = self.options, inputs["q"], inputs["query_starts"]
        layout = options.cache_layout(activations_of(options, q.dtype))
        geometry = layout.geometry_of({name: each.shape for name, each in inputs.items()})
        width = geometry.head_dim + ROPE_DIM * options.is_mla
        if q.ndim != 3 or q.shape[2] != width:
            raise InputError(f"q has shape {list(q.shape)}, not [tokens, heads, {width}].")
        batches.require_heads(q.shape[1], geometry.heads)
        batches.require_starts("query_starts", starts, len(q), "tokens in q")
        sizes = {"sequences": len(starts) - 1, "sequences + 1": len(starts)}
        sizes |= {"heads": q.shape[1], "kv_heads": geometry.heads}
        for port in self.inputs[1 + len(layout.buffers) :]:
            array = inputs[port.name]
            array = inputs[port.name] = (
                array.reshape(()) if not port.dims and array.size == 1 else array
            )
            due = [sizes.get(dim, n) for dim, n in zip(port.dims, array.shape, strict=False)]
            if array.ndim != len(port.dims) or list(array.shape) != due:
                known = ", ".join(str(sizes.get(dim, dim)) for dim in port.dims)
                raise InputError(f"{port.name} has shape {list(array.shape)}, not [{known}].")
        if options.page_lists == "indptr":
            indptr, indices, last = (inputs.pop(name) for name in _LISTS)
            tables = batches.table_of(indptr, indices, last, geometry.page_size)
            inputs["block_table"], inputs["kv_lengths"] = tables
        batches.require_pages(inputs["block_table"], inputs["kv_lengths"], geometry)
        if not options.empty_rows:
            batches.require_keys(starts, inputs["kv_lengths"], options.causal)
        return inputs


def _in_its_dtype(port: Port, argument: Array, q: Array) -> Array:
    """FP8 may come as bytes, and a table or a scale in a wider type."""
    dtype = port.format.dtype if port.format else q.dtype
    assert dtype is not None
    if port.format in (INT32, FLOAT32):
        return port.values_in(argument)
    if argument.dtype != dtype and not (argument.dtype == np.uint8 and dtype.itemsize == 1):
        hint = "" if port.name == "q" else "; pass the cache's format"
        raise WrongSignature(f"{port.name} has dtype {argument.dtype}, not {dtype}{hint}")
    return argument.view(dtype)
