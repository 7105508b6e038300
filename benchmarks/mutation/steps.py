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
_RULE = r"^(contract|recipe|rule)$"
_CAST = r"^rounding|^overflow$|clamped|^element|^format|^input-(rounded|truncated)|flushed-results"
_NARROWED = r"factor_dtype|intermediate_dtype"
_READ = r"cache-read-as|read-as|^scale-|scales-swapped|other-scale|-scale-for-|tensor-scale"

STEPS = {
    "load": Step(r"^input-|flushed-inputs|^(x|gate|up)-|^shifted", "blocks h g"),
    "indexing": Step(
        rf"{_PLACES}|unwritten|out-of-bounds|stray-read|partial-tile|-along-|^wrong-token"
    ),
    "packing": Step(rf"{_PLACES}|^(codes|array)-\w+-along", "", "buffer array"),
    "amax": Step(r"amax", "amax", "amax cur_amax"),
    "scale": Step(
        rf"^scale[-_s]|^limit|^margin|amax[-_](times|min|plus)|power.of.two|log2|nearest-scale|lowest-scale-|^format|{_RULE}",
        "scales scale",
        "scales scale",
    ),
    "scaled": Step(
        r"^scaled|^factor|operation-order|unrounded-scale|divides-by-scale|scale-inverted|^input-|^intermediate_dtype",
        "scaled",
    ),
    "cast": Step(_CAST, "codes", "codes"),
    "inverse": Step(r"scale_inv", "scale_inv", "scale_inv"),
    "history": Step(r"history", "history amax_history", "amax_history"),
    "decoded": Step(
        r"^element|^format|^result|^out_dtype|^scales?-|^gain", "values weights", "values weights"
    ),
    "block scale": Step(r"scale|^gain", "values"),
    "zero point": Step(r"zero|^version", "centred zeros"),
    "mean": Step(r"mean|^mu\b", "mu mean", "mu mean"),
    "centring": Step(r"mean|^mu\b|one-pass", "h"),
    "std": Step(r"std|variance", "std", "std"),
    "l1_norm": Step(r"l1_norm", "l1_norm", "l1_norm"),
    "l2_norm": Step(r"l2_norm", "l2_norm", "l2_norm"),
    "variance": Step(r"variance|^eps|rsigma", "variance rsigma", "rsigma"),
    "product": Step(rf"gamma|beta|{_NARROWED}", "v y", "y"),
    "activation": Step(rf"gelu|{_NARROWED}|gate|^up\b|alpha|^activation|^math", "g v h", "y"),
    "operand": Step(r"operands|read-as|^weights?-|^scales?[-_]|^gain", "w"),
    "sum": Step(r"^k-range|k-tail|split_k|accumulation|^sum-|operands|read-as", "sums"),
    "epilogue": Step(r"scale|^gain|^output|^out_dtype", "d scaled", "d"),
    "bias": Step(r"bias|^output|^out_dtype", "d", "d"),
    "slots": Step(
        r"^wrong-(page|offset|slot|place)|padding|slots|never-written", "pages offsets slots"
    ),
    "keys": Step(rf"^k[-_]|{_READ}|^division|^wrong-(page|offset|head|place)", "keys k", "k k_out"),
    "values": Step(
        rf"^v[-_]|{_READ}|^division|^wrong-(page|offset|head|place)|^gain",
        "values v out",
        "v v_out out",
    ),
    "heads": Step(r"kv-head|^wrong-head"),
    "pages": Step(r"block.table|pages|one-page|^wrong-page"),
    "scores": Step(r"softmax.scale|wrong-base|^score[-_]", "scores"),
    "mask": Step(r"mask|^causal|-key|keys-|length|^window"),
    "softmax": Step(r"wrong-base|normalize|^exp$|score-gain", "weights shares"),
    "scoring": Step(r"^scoring|score_dtype|^math", "scores"),
    "choice": Step(r"bias|^ties$|score_dtype|^(wrong|missing|extra)-expert", "keys topk_ids"),
    "routing weights": Step(r"renormalize|scaling_factor|weights", "topk_weights", "topk_weights"),
    "runs": Step(
        r"block_size|full-run|wrong-total|wrong-padding|list-too-short", "", "padded_total"
    ),
    "places": Step(r"wrong-padding|wrong-token|pair", "", "sorted_ids"),
    "block experts": Step(r"expert", "", "expert_ids"),
    "dispatch": Step(r"^(wrong|missing|extra)-expert|topk_ids"),
    "first product": Step(r"gate_up|^wrong-(token|expert)|k-tail", "gate up"),
    "second product": Step(r"^wrong-expert|k-tail", "rows"),
    "combining": Step(
        r"routing-weight|weight_on|^sum[-_]|^wrong-token|^(missing|extra|wrong)-expert",
        "out",
        "out",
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
