import subprocess
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from policies import LOG_ALL, gaussian, in_float64, logged, policy_of, policy_text

from bitparity import reference as ref
from bitparity.conformance.calling.frameworks import array_from
from bitparity.conformance.policy import Policy, Quantizer, quantizing
from bitparity.conformance.policy.statistics import losses_of
from bitparity.device.runtime.targets import get_target
from bitparity.reference.recipes.table import RECIPES

DEVICE = get_target().device


def test_a_weight_counts_once_a_step_and_an_activation_every_time():
    policy, x = policy_of(LogTensorStats=LOG_ALL), torch.tensor([1.0, 2.0])
    for name in ("weight", "activation"):
        for feed in (x, x + 2, x[:0]):
            policy.inspect_tensor("a", name, feed, 7)
    stats = policy.log_stats()
    assert stats["a", "weight", "l1_norm", 7] == 3
    assert stats["a", "activation", "std", 7] == pytest.approx(1.2909944)


def test_the_widest_block_of_either_orientation():
    blocks = [{"max_blockwise_dynamic_range": {"block_size": 2, "dims": dims}} for dims in (1, 2)]
    policy = policy_of(LogTensorStats={"tensors": ["weight", "gradient"], "stats": blocks})
    for name in ("weight", "gradient"):
        policy.inspect_tensor("a", name, torch.tensor([[1.0, 2, 0], [16, 64, 0], [0, 2**-9, 3]]))
    assert {key[1:3]: value for key, value in policy.log_stats().items()} == {
        ("weight", "max_blockwise_dynamic_range_block_size_2_dims_1_max_over_orientations"): 5,
        ("weight", "max_blockwise_dynamic_range_block_size_2_dims_2_max_over_orientations"): 6,
        ("gradient", "max_blockwise_dynamic_range_block_size_2_dims_1"): 2,
        ("gradient", "max_blockwise_dynamic_range_block_size_2_dims_2"): 6,
    }


def spread_out(*shape):
    return (gaussian(*shape) * 2 ** (4 * gaussian(*shape, seed=1)).clamp(-20, 8)).relu() - (
        gaussian(*shape, seed=2) > 1
    ) * 1e-6


def by_the_reference(x, recipe):
    computed = "computed" if ref.recipe(recipe).tensor_scale else "given"
    return ref.quantize(x.numpy(), recipe, tensor_scale=computed)


PLAIN = [n for n, r in RECIPES.items() if r.hadamard_signs is None and r.rounding != "stochastic"]


@pytest.mark.parametrize("recipe", PLAIN)
def test_fake_quant_and_its_losses_equal_the_reference(recipe):
    x = spread_out(128, 256)
    policy = policy_of(FakeQuant={"gemms": "fprop", "tensors": "weight", "quant_format": recipe})
    q, stats = by_the_reference(x, recipe), ref.TensorStats()
    got = policy.modify_tensor("a", "fprop", "weight", x.view(2, 64, 256))
    assert got.numpy().tobytes() == ref.dequantize(q).tobytes()
    stats.update(x.numpy(), q)
    assert losses_of(Quantizer(recipe)(x)).of_losses() == pytest.approx(stats.moments.of_losses())


@pytest.mark.parametrize(
    "name",
    [
        *("FP8E4M3", "fp8_delayed_scaling", "fp8_static.vllm", "MXFP8E4M3", "q4_1.gguf"),
        *("nvfp4.te", "nvfp4.trtllm", "nvfp4_stochastic.te", "fp8_128x128.te", "int4.gptq"),
    ],
)
@pytest.mark.parametrize("shape", [(40, 64), (7, 33)])
def test_the_kernels_quantise_as_the_reference_does(name, shape):
    recipe, x = replace(Quantizer(name).recipe, ragged=True), spread_out(*shape).to(DEVICE)
    scale = 3.3 if "delayed" in name else None
    bits = (x.view(torch.int32) >> 3 & 255) if "stochastic" in name else None
    ours, wanted = (
        run(x, recipe, scale, bits) for run in (quantizing.by_kernels, quantizing.by_reference)
    )
    assert [array_from(t).tobytes() for t in ours] == [array_from(t).tobytes() for t in wanted]


def test_a_hadamard_transform_is_undone():
    x = gaussian(5, 40).to(DEVICE)
    for axis in (0, 1):
        error = Quantizer("nvfp4_hadamard.te")(x, axis).dequantize() - x
        assert 0 < error.norm() / x.norm() < 0.15


def test_stochastic_rounding_repeats_within_a_step_and_leaves_torchs_generator_alone():
    quantizer, x, state = Quantizer("nvfp4_stochastic.te"), gaussian(8, 64), torch.get_rng_state()
    first = quantizer(x).codes
    assert torch.equal(quantizer(x).codes, first)
    quantizer.step()
    assert not torch.equal(quantizer(x).codes, first)
    assert torch.equal(torch.get_rng_state(), state)


def test_statistics_under_other_recipes_and_down_the_columns():
    names = ["mse", "mxfp8_mse_columnwise", "mxfp4.floor_nonzero_underflows%", "scale_inv_max"]
    policy = policy_of(LogFp8TensorStats={"tensors": "gradient", "stats": names})
    x = spread_out(64, 64)
    policy.inspect_tensor_postquantize("a", "gradient", Quantizer("mxfp8")(x))

    def restored(recipe):
        return ref.dequantize(by_the_reference(x, recipe)).astype(np.float64)

    assert list(policy.log_stats().values()) == pytest.approx(
        [
            np.mean((restored("mxfp8_e4m3.te") - x.numpy()) ** 2),
            np.mean((restored("mxfp8_e4m3_columns.te") - x.numpy()) ** 2),
            100 * np.mean((restored("mxfp4.floor") == 0) & (x.numpy() != 0)),
            2.0 ** np.ceil(np.log2(float(x.max()) / 448)),
        ]
    )


LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
RANK = """
import sys, torch
import torch.distributed as dist
from bitparity.conformance.policy import Policy

rank = int(sys.argv[1])
dist.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
policy, x = Policy.load("p.yaml", group=dist.group.WORLD), torch.load("feeds.pt")
policy.inspect_tensor("both", "activation", x[rank])
policy.inspect_tensor("both", "weight", x[0])
policy.inspect_tensor("split", "weight", x[rank], tp_group=dist.group.WORLD)
policy.inspect_tensor(f"stage{rank}", "gradient", x[rank])
torch.save(policy.log_stats(), f"{rank}.pt")
dist.destroy_process_group()
"""


@pytest.mark.parametrize("argument", ["group", "tp_group"])
def test_a_policy_does_not_keep_a_destroyed_group_alive(tmp_path, monkeypatch, argument):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    (tmp_path / "p.yaml").write_text(policy_text(LogTensorStats=LOG_ALL))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = weakref.ref(dist.group.WORLD)
        policy = Policy.load(tmp_path / "p.yaml", group=group() if argument == "group" else None)
        policy.inspect_tensor(
            "fc1", "weight", gaussian(4), tp_group=group() if argument == "tp_group" else None
        )
    finally:
        dist.destroy_process_group()
    assert group() is None
    with pytest.raises(ref.InputError, match=f"^{argument} has been destroyed"):
        policy.log_stats()


def test_a_rank_outside_its_group_is_told_so():
    with pytest.raises(ref.InputError, match="group that this rank is in"):
        Policy(group=dist.GroupMember.NON_GROUP_MEMBER)


@pytest.mark.slow
def test_two_processes_merge_their_statistics(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    x = gaussian(100), gaussian(7, 3) + 40
    torch.save(x, tmp_path / "feeds.pt")
    (tmp_path / "p.yaml").write_text(policy_text(LogTensorStats=LOG_ALL))
    command = [sys.executable, "-c", RANK]
    ranks = [subprocess.Popen([*command, rank, tmp_path / "store"], cwd=tmp_path) for rank in "01"]
    try:
        assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    stats = torch.load(tmp_path / "0.pt")
    assert stats == torch.load(tmp_path / "1.pt")
    for layer, tensor, feeds in (
        ("both", "activation", x),
        ("both", "weight", x[:1]),
        ("split", "weight", x),
        ("stage1", "gradient", x[1:]),
    ):
        assert logged(stats, layer, tensor) == pytest.approx(in_float64(*feeds), rel=1e-12)
