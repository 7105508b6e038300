"""Right kernels pass, wrong ones are told why, and impossible arguments are refused."""

from itertools import chain, product

import numpy as np
import pytest
import torch

from bitparity import device
from bitparity.conformance import assert_matches, check
from bitparity.conformance.adapters.in_tree import moe
from bitparity.conformance.calling.frameworks import tensor_from
from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.plan import Plan
from bitparity.conformance.core.settings import PROFILES
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.arrays import FLOAT_DTYPES
from bitparity.reference.base.errors import InputError
from zoo.moe_parts import LoopedLayer, Router, Sorter, sorted_layer, stable_top

BF16 = FLOAT_DTYPES["bfloat16"]
SHAPES = {"route": (4, 16), "align": (8, 2), "combine": (4, 2, 64), "layer": (6, 2, 4, 256, 128)}


def arguments_of(name, **options):
    contract = get_contract(f"moe/{name}", options)
    given = contract.signature.arguments(contract.ordinary(SHAPES[name], BF16))
    return contract.signature.by_name(map(tensor_from, given))


@pytest.mark.parametrize("layer", [LoopedLayer(), sorted_layer], ids=["looped", "sorted"])
def test_two_layers_in_torch_pass(layer):
    # benchmarks/moe_versions.py runs every check, and more seeds.
    options = {"scales": "block", "remote": True, "padding_ids": True, "dtypes": ["bfloat16"]}
    for seed in range(2):
        verdict = check(layer, "moe/layer", seed=seed, only="values", **options)
        assert verdict.passed, str(verdict)


def test_a_layer_may_round_inside_its_sigmoid():
    def in_bfloat16(x, w13, w2, weights, ids):
        both = (x.float() @ w13.float().mT).to(x.dtype)
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        rows = ((up + 1) * (gate * torch.sigmoid(gate * 1.702))).float() @ w2.float().mT
        by_expert = weights.new_zeros((len(x), len(w2))).scatter(1, ids.long(), weights)
        return (rows * by_expert.T[..., None]).sum(0).to(x.dtype)

    options = {"gate_up": "interleaved", "activation": "swiglu_oai", "dtypes": ["bfloat16"]}
    verdict = check(in_bfloat16, "moe/layer", only="values", **options)
    assert verdict.passed, str(verdict)


@pytest.mark.parametrize("scales", ["none", "tensor", "row", "block"])
def test_the_layer_is_sharp_even_on_the_weakest_tensor_cores(scales):
    declared = {"accumulation": "hopper.wgmma", "bias": True, "scales": scales}
    contract = get_contract("moe/layer", declared)
    inputs = contract.ordinary((5, 4, 6, 1024, 512), BF16)
    (out,) = judge(contract, inputs, correct_outputs(contract, inputs))
    low, high = (values_of(out.format, end) for end in out.ends)
    assert not out.mismatches
    assert out.unjudged is None
    assert np.mean(low == high) > 0.85
    # The rest are ties of the last rounding, or zeros.
    assert (high - low <= 2.0**-7 * np.abs(low) + 1e-3).all()


def test_dense_fp8_weights_that_would_let_zeros_pass_are_no_pass():
    torch.manual_seed(0)
    given = arguments_of("layer", scales="row")
    given["x"] = torch.randn_like(given["x"])
    for name in ("w13", "w2"):
        given[name] = torch.randn(given[name].shape).to(torch.float8_e4m3fn)
    out = device.moe_layer(**given, scales="row")
    with pytest.raises(AssertionError, match="could not be judged: over dense weights"):
        assert_matches(
            "moe/layer", tuple(given.values()), out, scales="row", accumulation="hopper.wgmma"
        )


def test_a_sort_may_give_another_order_each_time_and_lists_of_any_length():
    shuffled = Sorter(entries=lambda pairs: pairs[torch.randperm(len(pairs))])
    verdict = check(shuffled, "moe/align", only=["values", "repeat"])
    assert verdict.passed, str(verdict)


def test_torch_topk_is_told_its_one_line():
    router = Router(top=lambda keys, count: keys.topk(count, sorted=False).indices)
    options = {"only": "boundaries", "dtypes": ["float32"]}
    assert 'declare ties="any"' in str(check(router, "moe/route", **options))
    assert check(router, "moe/route", ties="any", **options).passed


def test_one_call_shows_which_expert_stood_in_for_which():
    given = arguments_of("layer")
    ids = given["topk_ids"].clone()
    wanted, other = int(ids[3, 1]), min({0, 1, 2, 3} - {*ids[3].tolist()})
    ids[3, 1] = other
    out = LoopedLayer()(*(given | {"topk_ids": ids}).values())
    text = f"token 3 gets the row of expert {other} in place of the row of expert {wanted}"
    with pytest.raises(AssertionError, match=text):
        assert_matches("moe/layer", tuple(given.values()), out)


def test_one_call_shows_which_expert_was_passed_over():
    logits = torch.tensor([[0.5, 3, 1, 2]] * 3)
    text = "token 1 is given expert 2, its number 3 of 4, in place of expert 3"
    with pytest.raises(AssertionError, match=text):
        assert_matches("moe/route", logits, {"topk_ids": torch.tensor([[1, 3], [2, 1], [3, 1]])})


def with_entry(value):
    def change(tensor):
        tensor.view(-1)[1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "options", "argument", "change", "text"),
    [
        (
            "route",
            {"top_k": 2, "groups": 4},
            "logits",
            lambda x: x[:, :10],
            "10 experts.* 4 groups",
        ),
        ("route", {"top_k": 8}, "logits", lambda x: x[:, :5], "5 experts"),
        (
            "align",
            {"num_experts": 8, "block_size": 4},
            "topk_ids",
            with_entry(8),
            r"topk_ids\[0, 1\] is 8, but there are 8 experts",
        ),
        ("layer", {}, "topk_ids", with_entry(4), r"topk_ids\[0, 1\] is 4, but there are 4 experts"),
        ("layer", {}, "topk_ids", with_entry(-2), r"topk_ids\[0, 1\] is -2"),
        ("layer", {"remote": True}, "expert_map", with_entry(4), "is 4, but there are 4 local"),
        ("layer", {}, "w13", lambda w: w[:, :128], "w13|w2"),
        ("layer", {}, "w2", lambda w: w.half(), "w2 .*float16"),
        ("layer", {"scales": "block"}, "w2_scale", lambda s: s[:, :1], "w2_scale"),
        ("combine", {"permuted": True}, "places", with_entry(8), "is 8, but there are 8 rows"),
    ],
)
def test_impossible_arguments_are_named(name, options, argument, change, text):
    given = arguments_of(name, **options)
    launch = getattr(device, f"moe_{name}")
    keywords = {key: each for key, each in options.items() if key not in ("remote", "permuted")}
    outputs = launch(**given, **keywords)
    given[argument] = change(given[argument])
    with pytest.raises(InputError, match=text):
        launch(**given, **keywords)
    with pytest.raises(InputError, match=text):
        assert_matches(f"moe/{name}", tuple(given.values()), outputs, **options)


def test_an_id_of_minus_one_points_to_its_option():
    given = arguments_of("layer")
    given["topk_ids"][0, 0] = -1
    out = device.moe_layer(**given)
    with pytest.raises(InputError, match="pass padding_ids=True"):
        assert_matches("moe/layer", tuple(given.values()), out)
    assert_matches("moe/layer", tuple(given.values()), out, padding_ids=True)


def test_a_sum_names_the_token_whose_row_it_took():
    rows, weights = arguments_of("combine").values()
    taken = rows.clone()
    taken[2, 1] = rows[3, 1]
    text = "token 2 gets the row of slot 1 for token 3 in place of the row of slot 1"
    with pytest.raises(AssertionError, match=text):
        assert_matches("moe/combine", (rows, weights), device.moe_combine(taken, weights))


def test_an_int64_id_does_not_wrap_to_a_right_one():
    logits, ids = torch.tensor([[0.5, 3, 1, 2]]), torch.tensor([[1, 3]])
    assert_matches("moe/route", logits, {"topk_ids": ids})
    with pytest.raises(AssertionError, match="2 of 2 elements of topk_ids differ"):
        assert_matches("moe/route", logits, {"topk_ids": ids + 2**32})


@pytest.mark.parametrize(
    ("name", "kernel", "axes"),
    [
        ("route", Router(top=lambda keys, k: stable_top(-keys, k)), ("token", "slot")),
        ("align", Sorter(padding=lambda pairs: 0), ("place",)),
        ("combine", lambda rows, weights: rows[:, 0], ("token", "channel")),
    ],
)
def test_the_map_is_drawn_on_the_operations_axes(name, kernel, axes):
    (result,) = check(kernel, f"moe/{name}", only="boundaries", dtypes=["float32"]).results
    found = result.failure.figures.map
    assert tuple(axis.name for axis in found.down + found.across) == axes


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("align", {"num_experts": n, "block_size": 3}) for n in (1, 2, 8)),
        *(("align", {"num_experts": n, "block_size": 1, "remote": True}) for n in (1, 3)),
        ("route", {"top_k": 1, "scoring": "sigmoid", "bias": True}),
        ("route", {"top_k": 9}),
        ("route", {"top_k": 3, "groups": 16, "top_groups": 3, "bias": True}),
        ("combine", {"permuted": True, "remote": True, "padding_ids": True}),
        ("layer", {"scales": "tensor", "remote": True, "padding_ids": True}),
    ],
)
def test_every_kind_of_input_is_valid_in_every_awkward_shape(name, options):
    contract = get_contract(f"moe/{name}", options)
    shapes = shapes_for(contract, Plan(PROFILES["standard" if name == "align" else "quick"], BF16))
    for shape, maker in product(shapes.awkward(), contract.makers["values"].values()):
        inputs = contract.make(maker, shape, BF16)
        contract.signature.inputs_from(contract.signature.arguments(inputs))
        assert contract.signature.shape_of(inputs) == shape
        for each in judge(contract, inputs, correct_outputs(contract, inputs)):
            assert not each.mismatches, (shape, each.output)
            assert each.unjudged is None, (shape, each.output)


@pytest.mark.slow
def test_every_input_of_the_standard_profile_can_be_made_for_every_claim():
    defaults = [(f"moe/{name}", {}) for name in SHAPES]
    for name, options in defaults + moe.claims(thorough=True):
        contract, plan = get_contract(name, options), Plan(PROFILES["standard"], BF16)
        shapes, made = shapes_for(contract, plan), []
        made += (example.inputs for example in shapes.random_inputs(0))
        made += (c.inputs for check in contract.value_checks for c in contract.cases(check, plan))
        if "sizes" not in moe.declarations(contract, True).get("skip", ()):
            large = (*shapes.production(), *shapes.batches())
            made = chain(made, (c.inputs for shape in large for c in shapes.large_cases(shape)))
        assert {contract.signature.flaw(inputs) for inputs in made} == {None}, contract.id


def test_a_layer_that_sums_in_another_order_each_time_is_told_so():
    def shuffled(x, w13, w2, weights, ids):
        slots = torch.randperm(ids.shape[1]).tolist()
        return sum(sorted_layer(x, w13, w2, weights[:, [j]], ids[:, [j]]) for j in slots)

    torch.manual_seed(0)
    verdict = check(shuffled, "moe/layer", only="repeat", dtypes=["bfloat16"], sum_dtype="input")
    assert "declare deterministic=False" in str(verdict)


def flushing_sum(rows):
    def flushed(values):
        return torch.where(values.abs() < 2.0**-126, 0, values)

    total = torch.zeros_like(rows[:, 0], dtype=torch.float32)
    for row in rows.float().unbind(1):
        total = flushed(total + flushed(row))
    return total.to(rows.dtype)


def test_a_sum_that_flushes_subnormals_passes_once_it_says_so():
    declared = {"weighted": False, "dtypes": ["bfloat16"], "only": "tiny"}
    (result,) = check(flushing_sum, "moe/combine", **declared).results
    assert result.failure.cause.declare == {"subnormals": "flushed"}
    assert check(flushing_sum, "moe/combine", subnormals="flushed", **declared).passed
    rows = torch.full((1, 2, 8), 2.0**-120, dtype=torch.bfloat16)
    with pytest.raises(AssertionError, match="8 of 8"):
        assert_matches("moe/combine", rows, rows[:, 0], weighted=False, subnormals="flushed")


def test_a_sum_of_many_tokens_is_tried_with_half_a_run_of_16_columns():
    def without_the_half_run(rows):
        out, columns = rows.float().sum(1).to(rows.dtype), rows.shape[2]
        if len(rows) > 256 and columns % 16 == 8:
            out[:, -8:] = 0
        return out

    declared = {"weighted": False, "dtypes": ["bfloat16"], "only": "shapes", "profile": "standard"}
    assert not check(without_the_half_run, "moe/combine", **declared).passed
