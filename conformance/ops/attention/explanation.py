"""What `bitparity explain attention/paged` says."""

from bitparity.conformance.core.contract import Section
from bitparity.conformance.ops.attention.options import AttentionOptions
from bitparity.conformance.ops.attention.ports import DIMS
from bitparity.reference.caches.table import cache_layout

_SIZES = [
    f"multiple_of and max_shape take these by name: {', '.join(DIMS)}. queries and keys are each "
    "sequence's.",
    "A kernel for decoding alone declares max_shape={'queries': 1}.",
]


def explanation(options: AttentionOptions) -> list[Section]:
    return [
        ("Arithmetic", _arithmetic(options)),
        ("Cache", _cache(options)),
        ("Roundings", _roundings(options)),
        ("Sizes", _SIZES),
        ("Source", ["The definition of attention. The bounds are derived in docs/attention.md."]),
        ("Evidence", ["It copies no library. FlashAttention-3 passes it on an H200."]),
    ]


def _arithmetic(options: AttentionOptions) -> list[str]:
    seen = "keys 0 to p" if options.causal else "all n keys"
    if options.window:
        seen = f"the {options.window} keys that end with key p"
    score = "softmax_scale * q . k"
    if options.softcap:
        score = f"{options.softcap:g} * tanh({score} / {options.softcap:g})"
    lines = [
        f"Of a sequence with n keys and m queries, query i is at p = i + n - m, and sees {seen}.",
        "Head h reads KV head h // (heads / kv_heads).",
        f"score = {score}",
        f"sum = the sum of exp(score){', plus exp(sinks[h])' * options.sinks}",
        "out = the sum of exp(score) * v, over sum",
    ]
    if options.lse:
        lines.append(f"lse = {options.lse}(sum){', without the sink' * (not options.sink_in_lse)}")
    if options.empty_rows:
        lse = f", and an lse of {options.empty_lse}" * bool(options.lse)
        lines.append(f"A query that sees no key gives zeros{lse}.")
    return lines


def _cache(options: AttentionOptions) -> list[str]:
    lines = [
        f"{options.layout}: {cache_layout(options.layout).summary}.",
        "Key j lies at offset j % page_size of its sequence's page j // page_size. Sequences may "
        "share pages.",
        "What lies in other pages, or past a sequence's end, must not matter, even if it is NaN.",
    ]
    if options.is_mla:
        lines.append("A key is the latent and then its 64 values of RoPE. Its value is the latent.")
    return lines


def _roundings(options: AttentionOptions) -> list[str]:
    held_in = {"q": "q's type", "input": "out's type"}.get(options.weight_format)
    relative_to = "their sum" if options.normalize_weights else "any running maximum"
    declared = {
        "Scaled queries and scores may be rounded to out's type.": options.score_dtype == "input",
        "exp may be a polynomial that errs by up to 2**-13.": options.exp == "polynomial",
        "Each split's result may be rounded to out's type.": options.split_dtype == "input",
        "v_scale multiplies the rounded output.": options.v_scale_applied == "output",
    }
    return [
        "Sums are float32 or a tensor core's, in any order, and the keys may be split in any way.",
        f"Weights may be rounded to {held_in or options.weight_format}, relative to {relative_to}.",
        "Keys and values may first be dequantised to out's type.",
        "exp, log and tanh may be the fast ones. The output is rounded to nearest even.",
        *(text for text, holds in declared.items() if holds),
    ]
