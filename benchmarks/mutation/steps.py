"""How bitparity speaks of each step that a subject's comments name. The table is model-labelled."""

from typing import NamedTuple


class Step(NamedTuple):
    """`causes` is a pattern for the ids of its mechanisms. `variables` are what the contract's own
    arithmetic calls its result, and `outputs` those of the kernel that it makes.
    """

    causes: str
    variables: str = ""
    outputs: str = ""


_PLACES = r"layout|^shifted|^repeated-|nibbles"
_CODES_READ = r"^(codes|array|buffer)(:|-\w+-along)"
_SCALE_RULE = r"^limit|^margin|amax[-_](times|min|plus)|power.of.two|log2|(nearest|lowest)-scale-?"
_TWICE = r"^input-(rounded|truncated)"
_NARROWED = r"factor_dtype|intermediate_dtype"
_FORMAT = r"^element|^format"
_CACHED = r"read-as|^scale-|scales-swapped|other-scale|-scale-for-|tensor-scale|^division"
_MISPLACED = r"^wrong-(page|offset|slot|head|place)"
_EXPERT = r"^(wrong|missing|extra)-expert"

STEPS = {
    "load": Step(r"^input-|flushed-inputs|^(gate|up)[-:]", "blocks h g"),
    "indexing": Step(rf"{_PLACES}|unwritten|out-of-bounds|stray-read|-along-|^wrong-token"),
    "packing": Step(rf"{_PLACES}|{_CODES_READ}", "", "buffer array"),
    # Quantisers and scales.
    "amax": Step(r"amax", "amax cur_amax", "amax cur_amax"),
    "scale": Step(
        rf"^scale[-_s:]|{_SCALE_RULE}|^format|^(contract|recipe|rule)$",
        "scales scale",
        "scales scale",
    ),
    "scaled": Step(
        rf"^scaled|^factor|operation-order|(unrounded|divides-by)-scale|{_TWICE}|{_NARROWED}",
        "scaled",
    ),
    "cast": Step(
        rf"^rounding|^overflow$|clamped|{_FORMAT}|{_TWICE}|flushed-results",
        "codes written_k",
        "codes",
    ),
    "inverse": Step(r"scale_inv", "scale_inv", "scale_inv"),
    "history": Step(r"history", "amax_history", "amax_history"),
    # Decoding.
    "exponent": Step(rf"{_FORMAT}|{_CODES_READ}", "exponent"),
    "fraction": Step(rf"{_FORMAT}|{_CODES_READ}", "fraction"),
    "block scale": Step(r"scale|^gain|^decoder", "values scales"),
    "zero point": Step(r"zero[-_]point|^version", "centred"),
    "decoded": Step(
        rf"{_FORMAT}|^result|^decoder|^out_dtype|scales?-|^gain",
        "normal size values weights",
        "values weights",
    ),
    # Statistics, norms and activations.
    "mean": Step(r"mean|^mu\b", "mu mean", "mu mean"),
    "centring": Step(r"mean|^mu\b|one-pass", "h"),
    "std": Step(r"std|variance", "std", "std"),
    "l1_norm": Step(r"l1_norm", "l1_norm", "l1_norm"),
    "l2_norm": Step(r"l2_norm", "l2_norm", "l2_norm"),
    "variance": Step(r"variance|^eps|rsigma", "variance rsigma", "rsigma"),
    "product": Step(rf"gamma|beta|{_NARROWED}", "v y", "y"),
    "activation": Step(rf"gelu|{_NARROWED}|gate|^up\b|alpha|^activation|^math", "g v h", "y"),
    "normed": Step(r"rsigma", "normed"),
    "dx": Step(r"^dx|gamma", "dx", "dx"),
    "dgamma": Step(r"dgamma|^sum", "dgamma", "dgamma"),
    # Matrix products.
    "operand": Step(r"operands|read-as|^weights?-|^scales?[-_]|^gain", "w"),
    "sum": Step(r"^k-range|k-tail|split_k|accumulation|^sum-|operands|read-as", "sums a b"),
    "epilogue": Step(r"scale|^gain|^output|^out_dtype", "scaled d", "d"),
    "bias": Step(r"bias|^output|^out_dtype", "with_bias d", "d"),
    # Caches and attention.
    "slots": Step(rf"{_MISPLACED}|padding|slots|never-written"),
    "keys": Step(rf"^k[-_:]|{_CACHED}|{_MISPLACED}", "keys scaled_k k_out", "k k_out"),
    "values": Step(rf"^v[-_:]|{_CACHED}|{_MISPLACED}", "values scaled_v v_out", "v v_out"),
    "heads": Step(r"kv.head|^wrong-head"),
    "pages": Step(r"block.table|pages|one-page|^wrong-page"),
    "scores": Step(r"softmax.scale|wrong-base|^score[-_]", "dots scores"),
    "mask": Step(r"mask|^causal|-key|keys-|length|^window|_position", "mask"),
    "softmax": Step(r"wrong-base|normalize|^exp$|score-gain", "weights shares"),
    "mixing": Step(r"^gain|^output", "out", "out"),
    # Mixtures of experts.
    "scoring": Step(r"^scoring|score_dtype|^math", "scores"),
    "choice": Step(rf"bias|^ties$|score_dtype|{_EXPERT}", "keys topk_ids"),
    "routing weights": Step(
        r"renormalize|scaling_factor|weights", "chosen topk_weights", "topk_weights"
    ),
    "runs": Step(r"block_size|full-run|wrong-total", "", "padded_total"),
    "places": Step(r"wrong-(padding|token)|pair", "", "sorted_ids"),
    "block experts": Step(r"expert", "", "expert_ids"),
    "dispatch": Step(rf"{_EXPERT}|topk_ids"),
    "first product": Step(r"gate_up|^wrong-(token|expert)|k-tail", "gate_up gate"),
    "second product": Step(r"^wrong-expert|k-tail", "rows"),
    "combining": Step(
        rf"routing-weight|weight_on|^sum[-_]|^wrong-token|{_EXPERT}", "weighted out", "out"
    ),
}

# What a cause may say of an argument, after its name.
MISREADINGS = r"rounded-to|negated|inverted|ignored|gain|and-\w+-swapped|\w+-along"

# The patterns that say what one output's wrong values are.
RELATIONS = (
    *("clamped", "floored", "flushed", "constant", "sign-lost", "negated", "offset"),
    *("inverted", "coarse", "gain", "scale-offset", "shifted", "repeated-rows", "repeated-columns"),
)
# The ids that say where or on which values a kernel is wrong, or what comes out, but not why.
PATTERNS = "|".join(
    [
        *RELATIONS,
        r"(first|last|later|periodic)-(row|column|element|expert)s",
        "one-(lane|patch|expert)|partial-tile|unknown-layout",
        "zero-sign|nan-(lost|made)|nan|infinity|negative-zero|top-binade|lost-carry",
        "(near-|scale-near-)?ties|(subnormal|overflowing)-(input|result|value)",
        "(zero|nan|infinite)-block|(zero|tiny)-tensor|(lowest|highest|nan|negative)-scale",
        r"(nan|infinite|negative|negative-zero|subnormal|top-exponent)-code",
        "(negative|large)-scores|empty-rows|several-queries|after-a-prefix|late-maximum|long-rows",
        "gain-error|all-zero-output",
        "unwritten-(output|padding)|out-of-bounds-(read|write)|stray-read|nondeterministic",
    ]
)
# These too only say what the lists of `moe/align` hold.
SORTING_PATTERNS = f"{PATTERNS}|wrong-.*|list-too-short"
