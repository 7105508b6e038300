"""A policy on small models. On a machine with a GPU, they run there."""

import copy
import gc
import pickle
import sys

import pytest
import torch
from policies import GEMMS, INPUTS, LOG_ALL, TENSORS, gaussian, in_float64, logged, policy_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from bitparity import reference as ref
from bitparity.conformance import check
from bitparity.conformance.policy import LiveCheck, Policy, Quantizer, TensorSaver
from bitparity.device.runtime.targets import get_target

DEVICE = get_target().device
LOG_LOSSES = {"tensors": INPUTS, "stats": ["underflows%", "overflows%", "mse"]}


@pytest.fixture
def mlp():
    torch.manual_seed(0)
    layers = nn.Linear(64, 96), nn.ReLU(inplace=True), nn.Linear(96, 32, bias=False)
    return nn.Sequential(*layers).to(DEVICE)


def one_pass(model, x=None, forward=None):
    """The output, then the gradients of the input and of each parameter."""
    x = (gaussian(2, 16, 64) if x is None else x).to(DEVICE).requires_grad_()
    y = (forward or model)(x)
    gradient = gaussian(*y.shape, seed=1).to(y)
    return [y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], gradient)]


def all_equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def rounded(x, recipe, axis=1):
    x = x.detach().cpu().numpy()
    values = ref.dequantize(ref.quantize(x, ref.recipe(recipe, axis=axis - 2)))
    return torch.from_numpy(values).to(DEVICE)


@pytest.mark.parametrize("autocast", [False, True])
def test_looking_changes_no_bit_and_leaves_the_model_as_it_was(mlp, autocast):
    def forward(x):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            return mlp(x)

    policy = policy_of(DisableFP8Layer={}, LogTensorStats=LOG_ALL, LogFp8TensorStats=LOG_LOSSES)
    before, stored = one_pass(mlp, forward=forward), [dict(vars(each)) for each in mlp]
    size = len(pickle.dumps(mlp))
    with policy.applied(mlp, recipe="mxfp8"):
        assert all_equal(one_pass(mlp, forward=forward), before)
    assert len(policy.log_stats()) == 2 * (6 * 8 + 3 * 3)
    assert [list(vars(each)) for each in mlp] == [list(each) for each in stored]
    assert len(pickle.dumps(mlp)) == size
    assert all_equal(one_pass(mlp, forward=forward), before)
    assert policy.log_stats() == {}


@pytest.mark.parametrize("features", [{}, {"FakeQuant": {"gemms": "wgrad", "tensors": "output"}}])
def test_all_six_tensors_are_seen_despite_an_in_place_activation(mlp, features):
    features = {name: {**options, "quant_format": "FP8E4M3"} for name, options in features.items()}
    policy = policy_of(LogTensorStats=LOG_ALL, **features)
    with policy.applied(mlp):
        y, dx, dw, *_ = one_pass(mlp)
    x = gaussian(2, 16, 64).to(DEVICE)
    gradient = gaussian(*y.shape, seed=1).to(DEVICE) @ mlp[2].weight * (mlp[0](x) > 0)
    stats = policy.log_stats()
    for name, tensor in zip(TENSORS, (x, mlp[0].weight, gradient, mlp[0](x), dx, dw), strict=True):
        assert logged(stats, "0", name) == pytest.approx(in_float64(tensor), rel=1e-4), name


@pytest.mark.parametrize(
    ("features", "recipe", "expected", "down_the_columns"),
    [
        ({}, "mxfp8", "mxfp8_e4m3.te", 0),
        ({"quant_format": "mxfp4.floor"}, None, "mxfp4.floor", 0),
        ({"quant_format": "MXFP8E5M2"}, "nvfp4.te", "mxfp8_e5m2.te", 1),
    ],
)
def test_each_gemm_gets_the_references_operands(mlp, features, recipe, expected, down_the_columns):
    fake = {"FakeQuant": {"gemms": GEMMS, "tensors": INPUTS, **features}} if features else {}
    layer, x, g = mlp[0], gaussian(32, 64).to(DEVICE), gaussian(32, 96, seed=1).to(DEVICE)
    with policy_of(**fake).applied(layer, recipe=recipe):
        got = one_pass(layer, x.clone())
    rows = [rounded(each, expected) for each in (x, layer.weight, g)]
    columns = [rounded(each, expected, down_the_columns) for each in (x, layer.weight, g)]
    y = nn.functional.linear(rows[0], rows[1], layer.bias)
    assert all_equal(got, [y, rows[2] @ columns[1], columns[2].T @ columns[0], g.sum(0)])


def test_a_disabled_gemm_stays_in_high_precision_and_an_output_can_be_rounded(mlp):
    fake = {"gemms": "fprop", "tensors": "output", "quant_format": "mxfp4.floor"}
    layer, x = mlp[2], gaussian(32, 96)
    y, dx, dw = one_pass(layer, x.clone())
    policy = policy_of(DisableFP8GEMM={"gemms": "dgrad"}, FakeQuant=fake)
    with policy.applied(layer, recipe="fp8_block_scaling"):
        got = one_pass(layer, x.clone(), lambda x: layer(x).mul_(1))
    assert all_equal(got[:2], [rounded(y, "mxfp4.floor"), dx])
    assert 0 < (got[2] - dw).norm() / dw.norm() < 0.1


def test_delayed_scaling_overflows_until_its_history_catches_up(mlp):
    policy, seen = policy_of(LogFp8TensorStats=LOG_LOSSES), []
    with policy.applied(mlp, recipe="fp8_delayed_scaling"):
        for largest in (1, 1, 4, 4):
            mlp(torch.tensor([1.0] * 48 + [largest] * 16, device=DEVICE))
            seen.append(logged(policy.log_stats(), "0", "activation")["overflows%"])
            policy.step()
    assert seen == [0, 0, 25, 0]


def test_a_checkpointed_pass_is_counted_once(mlp):
    runs = []
    for forward in (mlp, lambda x: checkpoint(mlp, x, use_reentrant=False)):
        with policy_of(LogTensorStats=LOG_ALL).applied(mlp, recipe="mxfp8") as policy:
            runs.append((one_pass(mlp, forward=forward), policy.log_stats()))
    assert all_equal(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1]


def test_a_compiled_model_follows_the_policy_and_then_forgets_it(mlp):
    compiled = torch.compile(mlp, backend="eager")
    before, runs = one_pass(compiled), []
    for model in (mlp, compiled):
        with policy_of(LogTensorStats=LOG_ALL).applied(model, recipe="mxfp8") as policy:
            runs.append((one_pass(model), policy.log_stats()))
    assert all_equal(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1]
    assert all_equal(one_pass(compiled), before)


def test_the_projections_inside_multihead_attention_are_layers():
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(64, 4, 32, dropout=0, batch_first=True)
    model, policy = nn.TransformerEncoder(block, 1).to(DEVICE), policy_of(LogTensorStats=LOG_ALL)
    before = one_pass(model)
    with policy.applied(model):
        torch.testing.assert_close(one_pass(model), before, rtol=1e-4, atol=1e-5)
        names = {key[0].rpartition(".")[2] for key in policy.log_stats() if key[1] == "wgrad"}
        padding = (torch.arange(16, device=DEVICE) > 12).expand(2, 16)
        with torch.no_grad():
            model.eval()(gaussian(2, 16, 64).to(DEVICE), src_key_padding_mask=padding)
    assert names == {"q_proj", "k_proj", "v_proj", "out_proj", "linear1", "linear2"}
    assert len({key[0] for key in policy.log_stats()}) == 6
    assert model.use_nested_tensor


class WithAdapter(nn.Linear):
    def __init__(self):
        super().__init__(64, 8)
        self.adapter = nn.Linear(64, 8)

    def forward(self, x):
        return self.adapter(x) + super().forward(x)


def test_a_subclass_keeps_its_forward_and_is_told_from_its_child():
    model = nn.ModuleDict({"top": WithAdapter()}).to(DEVICE).top
    policy = policy_of({"exact_layer_names": "WithAdapter"}, LogTensorStats=LOG_ALL)
    before = one_pass(model)
    with policy.applied(model):
        assert all_equal(one_pass(model), before)
    assert logged(policy.log_stats(), "WithAdapter", "weight")["max"] == model.weight.max()


@pytest.mark.parametrize("product", [torch.mm, lambda x, w: torch.addmm(x[0, 0], x, w, alpha=2)])
def test_a_layer_that_the_policy_cannot_reach_is_reported(mlp, product):
    mlp[2].forward = lambda x: product(x, mlp[2].weight.T)
    with Policy().applied(mlp, recipe="mxfp8"), pytest.warns(UserWarning, match="2 is a Linear"):
        one_pass(mlp, gaussian(16, 64))


def test_addmm_may_name_its_arguments_and_add_a_whole_matrix(mlp):
    layer, residual = mlp[0], gaussian(16, 96).to(DEVICE).requires_grad_()
    layer.forward = lambda x: torch.addmm(residual, mat1=x, mat2=layer.weight.T)
    with Policy().applied(layer, recipe="mxfp8"):
        layer(gaussian(16, 64).to(DEVICE)).sum().backward()
    assert (residual.grad == 1).all()


@pytest.mark.parametrize("copy_of", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_made_under_a_policy_does_not_stay_quantised(mlp, copy_of):
    with Policy().applied(mlp, recipe="mxfp8"):
        twin = copy_of(mlp)
    assert all_equal(one_pass(twin), one_pass(mlp))
    with Policy().applied(twin, recipe="mxfp8"):
        assert not all_equal(one_pass(twin), one_pass(mlp))


def test_a_variant_of_a_recipe_is_taken_like_a_name(mlp):
    variant, layer = ref.recipe("mxfp4.floor", rounding="toward_zero"), mlp[2]
    with Policy().applied(layer, recipe=variant):
        weight = layer(torch.eye(96, device=DEVICE)).detach().T.cpu().numpy()
    assert (weight == ref.dequantize(ref.quantize(layer.weight.numpy(force=True), variant))).all()


def test_a_quantizer_counts_a_negative_axis_from_the_end():
    quantizer, x = Quantizer("mxfp4.floor"), gaussian(32, 64)
    assert [quantizer(x, axis).scales.shape for axis in (-1, -2)] == [(32, 2), (64, 1)]


def test_watchers_may_come_from_a_generator(mlp):
    seen = []
    with Policy().applied(mlp, watchers=(lambda *given: seen.append(given) for _ in range(1))):
        one_pass(mlp)
    assert len(seen) == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Quantizer("fp8_current_scaling", "grad"), "Did you mean .*'gradient'"),
        (lambda: Quantizer("mxfp8")(gaussian(2, 2), 2), "axis is 2"),
        (lambda: Policy().applied(nn.Linear(1, 1), watchers=print).__enter__(), "give a list"),
        (lambda: LiveCheck("mine.py:cast", "cast/bf16"), "cannot be called"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ref.InputError, match=message):
        call()


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_leaves_nothing_behind(mlp, error):
    def watcher(*arguments):
        raise error

    before = one_pass(mlp)
    with pytest.raises(error), Policy().applied(mlp, recipe="mxfp8", watchers=[watcher]):
        one_pass(mlp)
    assert not torch.overrides.has_torch_function((before[0],))
    with Policy().applied(mlp):
        assert all_equal(one_pass(mlp), before)
        with pytest.raises(ref.InputError, match="already under"), Policy().applied(mlp):
            pass


def test_an_empty_batch_passes_through(mlp):
    with policy_of(LogTensorStats=LOG_ALL).applied(mlp, recipe="fp8_current_scaling") as policy:
        assert one_pass(mlp, torch.zeros(0, 64))[0].shape == (0, 32)
    assert {key[1] for key in policy.log_stats()} == {"weight", "wgrad"}


@pytest.mark.parametrize("logs", [True, False])
def test_memory_does_not_grow_with_the_steps(mlp, logs):
    def held_after(steps):
        for _ in range(steps):
            one_pass(mlp)
            if logs:
                policy.log_stats()
            policy.step()
        sys._clear_type_cache()
        gc.collect()
        return sys.getallocatedblocks(), sum(type(o) is torch.Tensor for o in gc.get_objects())

    policy = policy_of(LogTensorStats=LOG_ALL, LogFp8TensorStats=LOG_LOSSES)
    with policy.applied(mlp, recipe="fp8_delayed_scaling"):
        (blocks, tensors), (later_blocks, later_tensors) = held_after(8), held_after(25)
    assert later_tensors == tensors
    assert later_blocks - blocks < 25


def truncating(x):
    return (x.float().view(torch.int32) >> 16).to(torch.int16).view(torch.bfloat16)


def test_saved_tensors_feed_the_tensors_check(mlp, tmp_path):
    saver = TensorSaver(tmp_path)
    with Policy().applied(mlp, watchers=[saver]):
        one_pass(mlp), one_pass(mlp)
    assert saver.saved == len(list(tmp_path.iterdir())) == 6
    verdict = check(lambda x: x.bfloat16(), "cast/bf16", only="tensors", tensors=tmp_path)
    assert verdict.passed
    assert "in 6 tensors" in verdict.results[0].notes[0]


def test_a_kernel_is_checked_on_tensors_as_they_pass(mlp):
    right = LiveCheck(lambda x: x.bfloat16(), "cast/bf16", device=DEVICE)
    wrong = LiveCheck(truncating, "cast/bf16", device=DEVICE)
    assert not right.verdict.passed
    before = one_pass(mlp)
    with Policy().applied(mlp, watchers=[right, wrong]):
        assert all_equal(one_pass(mlp), before)
    assert right.verdict.passed
    assert right.verdict.results[0].elements == 32 * (64 + 96 + 96 + 32) + 96 * (64 + 32)
    failure = wrong.verdict.results[0].failure
    assert failure.cause.id == "rounding=toward_zero"
    assert failure.case == "the activation of 0 at step 0"
