"""The variants of a mixture-of-experts layer, as data."""

from dataclasses import dataclass

SCORINGS = ("softmax", "sigmoid")
# How many of a group's best experts add up to its score.
GROUP_SCORES = {"max": 1, "top2": 2}
# What the routing weight multiplies, in the order of the layer's steps.
WEIGHT_PLACES = {
    "input": "x, before it is quantised",
    "gate_up": "the first GEMM's result",
    "intermediate": "h, before it is quantised",
    "output": "the second GEMM's result",
}
# Which activations are quantised along with the weights.
QUANTIZED = {"all": ("x", "h"), "weights_and_x": ("x",), "weights": ()}


@dataclass(frozen=True)
class GateUpOrder:
    """Where the rows of the gate and of the up projection lie in `w13`."""

    summary: str
    gate_leads: bool
    interleaved: bool = False

    def rows(self, intermediate: int) -> tuple[slice, slice]:
        """The gate's, and the up projection's."""
        step, gap = (2, 1) if self.interleaved else (1, intermediate)
        first, second = (slice(at, at + step * intermediate, step) for at in (0, gap))
        return (first, second) if self.gate_leads else (second, first)


GATE_UP_ORDERS = {
    "gate_first": GateUpOrder("the gate is the first half of w13's rows", True),
    "up_first": GateUpOrder("the gate is the second half of w13's rows", False),
    "interleaved": GateUpOrder("the gate is w13's even rows, and up its odd ones", True, True),
}


@dataclass(frozen=True)
class Activation:
    """h = function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)."""

    formula: str
    function: str
    # SiLU is gate * sigmoid(alpha * gate).
    alpha: float = 1.0
    limit: float = float("inf")
    up_offset: float = 0.0


ACTIVATIONS = {
    "silu": Activation("silu(gate) * up", "silu"),
    "gelu": Activation("gelu(gate) * up, with erf", "erf_gelu"),
    "gelu_tanh": Activation("gelu(gate) * up, with tanh", "gelu"),
    "swiglu_oai": Activation(
        "g * sigmoid(1.702 g) * (u + 1), with g = min(gate, 7) and u = clamp(up, -7, 7)",
        "silu",
        alpha=1.702,
        limit=7.0,
        up_offset=1.0,
    ),
}


@dataclass(frozen=True)
class Scaling:
    """What shares a float32 scale in a layer of E4M3 GEMMs. A size of 0 stands for all.

    `cell` is the rows and columns of one expert's matrix. `block` is the columns of one row of
    activations, or None if their scale is given. A kernel may raise an amax to `amax_floor`.
    """

    summary: str
    cell: tuple[int, int]
    block: int | None
    amax_floor: float = 0.0


SCALINGS = {
    "tensor": Scaling("a scale for each expert's matrix, and given ones for x and h", (0, 0), None),
    # The floors are vLLM's for a row, and DeepGEMM's for a block, the highest that are known.
    "row": Scaling("a scale for each row of a matrix, of x and of h", (1, 0), 0, 1 / 512),
    "block": Scaling(
        "a scale for each 128 x 128 weights, and each 128 values of x and h", (128, 128), 128, 1e-4
    ),
}
