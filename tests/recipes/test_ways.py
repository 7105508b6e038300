"""A generic recipe accepts each sound way, and only one of them in a run."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from command import forked
from recipe_inputs import reference_kernel
from safetensors.torch import load_file, save_file

from bitparity import reference as ref
from bitparity.conformance import assert_matches, check, identify
from bitparity.conformance.judging.judge import correct_outputs
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.recipes import arithmetic
from bitparity.reference.recipes.table import RECIPES
from zoo import FAULTS, ordinary
from zoo.family_faults import Scaled, by_reciprocal, reciprocal_for_few_rows
from zoo.specimen import causes_in

EDGES = ["boundaries", "tiny", "nonfinite"]
BF16 = {"dtypes": ["bfloat16"]}
GROUPS = "quantize/fp8_1x128"
EXACT_RCP = arithmetic._approximate_reciprocal


def rcp_of_a_gpu(value, ulps):
    """An ulp off for one significand in eight, as on Hopper."""
    mixed = (
        (np.asarray(value, np.float32).view(np.uint32) & 0x7FFFFF).astype(np.int64) * 40503 % 997
    )
    return EXACT_RCP(value, np.select([mixed < 45, mixed < 132], [-1, 1], 0).astype(np.int32))


def kernel_in_a_way(family, options, **fields):
    contract = get_contract(f"quantize/{family}", options)
    contract = replace(contract, recipe=replace(contract.recipe, **fields))

    def kernel(*arguments):
        with mock.patch.object(arithmetic, "_approximate_reciprocal", rcp_of_a_gpu):
            return tuple(
                correct_outputs(contract, contract.signature.inputs_from(arguments)).values()
            )

    return kernel


def failed(verdict):
    return {result.check: result.pin for result in verdict.results if result.failed}


def each_way(family):
    """Every formula, at least once."""
    ways = RECIPES[family].ways
    for turn in range(max(len(ways.scale_rules), len(ways.scalings))):
        factor, scaled = ways.scalings[turn % len(ways.scalings)]
        fields = {"scale_rule": ways.scale_rules[turn % len(ways.scale_rules)]}
        fields |= {"factor": factor, "scaled": scaled}
        options = {"tensor_scale": "computed"} if ways.tensor_scale_rules and turn < 6 else {}
        fields |= {"tensor_scale_rule": ways.tensor_scale_rules[turn]} if options else {}
        dtype = ("bfloat16", "float16", "float32")[turn % 3]
        yield pytest.param(family, dtype, options, fields, id=f"{family}-{turn}")


@pytest.mark.sampled(every=10)
@pytest.mark.parametrize(
    ("family", "dtype", "options", "fields"),
    [way for name in ("fp8_1x128", "int8_row", "nvfp4") for way in each_way(name)],
)
def test_each_way_passes(family, dtype, options, fields):
    kernel = kernel_in_a_way(family, options, **fields)
    declared = {"framework": "numpy", "dtypes": [dtype], "only": ["values", *EDGES]}
    verdict = check(kernel, f"quantize/{family}", **declared, **options)
    assert verdict.passed, verdict


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize(
    ("library", "family"),
    [
        ("fp8_tensor.te", "fp8_tensor"),
        ("fp8_tensor.vllm", "fp8_tensor"),
        ("fp8_row.vllm", "fp8_row"),
        ("fp8_row.sglang_fast", "fp8_row"),
        ("fp8_1x128.vllm@0.36", "fp8_1x128"),
        ("fp8_1x128.vllm_triton", "fp8_1x128"),
        ("fp8_1x128.sglang", "fp8_1x128"),
        ("fp8_128x128.deepgemm", "fp8_128x128"),
        ("int8_row.vllm", "int8_row"),
        ("int8_1x128.vllm_fused", "int8_1x128"),
        ("nvfp4.te", "nvfp4"),
        ("nvfp4.vllm", "nvfp4"),
        ("nvfp4.torchao", "nvfp4_decode_scale"),
    ],
)
def test_a_librarys_way_passes_and_is_named(library, family):
    kernel = kernel_in_a_way(library, {})
    verdict = check(kernel, f"quantize/{family}", framework="numpy", only=EDGES, **BF16)
    assert verdict.passed, verdict
    assert library in verdict.results[0].notes[0].partition("It is that of ")[2].partition(". ")[0]


@pytest.mark.parametrize("library", ["fp8_1x128.torchao", "fp8_1x128.te"])
def test_a_16_bit_or_power_of_two_scale_is_no_way_but_is_named(library):
    verdict = check(reference_kernel(library), GROUPS, framework="numpy", only="values", **BF16)
    assert verdict.results[0].failure.cause.declare == {"contract": f"quantize/{library}"}


@pytest.mark.parametrize("block", [32, (16, 32), "axis"])
def test_any_block(block):
    kernel = reference_kernel("fp8_1x128.sglang", block=block)
    assert check(kernel, GROUPS, block=block, framework="numpy", only=EDGES, **BF16).passed


def test_experts_and_blocks_down_the_columns():
    options = {"axis": 0, "experts": True}
    kernel = reference_kernel("fp8_1x128.sglang", **options)
    assert check(kernel, GROUPS, framework="numpy", only=EDGES, **BF16, **options).passed


@pytest.mark.slow
def test_a_way_for_each_dtype_fails_in_whichever_check_runs_alone():
    def kernel(x):
        return (Scaled() if x.dtype == torch.float32 else Scaled(scale_down=by_reciprocal))(x)

    for only in ("values", "shapes"):
        assert failed(check(kernel, GROUPS, only=only)) == {only: "mixed-ways"}


def test_a_way_for_large_values_fails():
    def scale_down(blocks, scale):
        return torch.where(scale > 4, by_reciprocal(blocks, scale), blocks / scale)

    assert failed(check(Scaled(scale_down=scale_down), GROUPS, only="boundaries", **BF16))


@pytest.mark.slow
def test_alternating_exact_ways_do_not_pass_for_an_approximate_one():
    def scale(amax):
        amax, odd = amax.clamp(min=1e-10), torch.arange(len(amax))[:, None, None] % 2 == 1
        return torch.where(odd, amax * (1 / 448), amax / 448)

    verdict = check(Scaled(scale=scale), GROUPS, only="boundaries", **BF16)
    assert failed(verdict)
    assert "none that is sound" in verdict.results[0].notes[0]


@pytest.mark.slow
def test_codes_from_amax_under_a_floored_scale_fail():
    def scale_down(blocks, scale):
        return blocks * (448 / blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30))

    kernel = Scaled(scale=lambda amax: (amax / 448).clamp(min=1e-8), scale_down=scale_down)
    assert failed(check(kernel, GROUPS, only="tiny", **BF16))


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize(
    ("option", "fits"),
    [
        ({"amax_min": 1e-10}, True),
        ({"amax_min": 0}, False),
        ({"nonfinite": "propagate"}, True),
        ({"nonfinite": "skip"}, False),
        ({"scale_rule": "amax * (1 / 448)"}, False),
    ],
)
def test_an_option_fixes_a_choice(option, fits):
    assert check(Scaled(), GROUPS, only=EDGES, **BF16, **option).passed == fits


@pytest.mark.slow
@pytest.mark.parametrize(
    "scale",
    [
        lambda amax: amax / 448 + 1e-12,
        lambda amax: (amax + 1e-6) / 448,
        lambda amax: amax.clamp(min=1e-2) / 448,
    ],
    ids=["scale + eps", "amax + eps", "a high floor"],
)
def test_a_convention_is_told_the_line_that_makes_it_pass(scale):
    (result,) = check(Scaled(scale=scale), GROUPS, only="tiny", **BF16).results
    assert check(Scaled(scale=scale), GROUPS, **BF16, **result.failure.cause.declare).passed


# Under a generic recipe, these three are sound ways.
CONVENTIONS = {"nvfp4-one-division", "nvfp4-floors-its-scale", "nvfp4-scale-in-another-order"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        each
        for each in FAULTS
        if str(each.contract).startswith("quantize/nvfp4.") and not each.needs_gpu
    ],
    ids=lambda fault: fault.name,
)
def test_the_zoos_nvfp4_faults_still_fail(fault):
    fault = replace(fault, contract="quantize/nvfp4", keywords=fault.keywords | BF16)
    with mock.patch("bitparity.conformance.diagnosis.search.suspects_for", return_value=()):
        caught = any(result.failed for result in fault.results())
    assert caught == (fault.name not in CONVENTIONS)


@pytest.mark.slow
def test_assert_matches_takes_one_way_and_no_mixture():
    x = torch.randn(512, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    divided, multiplied = Scaled()(x), Scaled(scale_down=by_reciprocal)(x)
    for outputs in (divided, multiplied, ordinary.per_group_fp8(x)):
        assert_matches(GROUPS, x, outputs)
    with pytest.raises(AssertionError, match="scaled value is first rounded to bfloat16"):
        assert_matches(GROUPS, x, Scaled(scale_down=lambda b, s: (b / s).bfloat16())(x))
    with pytest.raises(AssertionError, match="none that is sound"):
        assert_matches(GROUPS, x, (torch.cat([divided[0][:300], multiplied[0][300:]]), divided[1]))


def test_identify_falls_back_on_the_family_and_says_the_way():
    found = identify(ordinary.per_token_fp8, **BF16)
    assert [match.contract for match in found.matches] == ["quantize/fp8_row"]
    assert "the scale is at least 1e-08" in str(found)


def rmsnorm_then(quantize):
    def kernel(x, gamma):
        v = x.float()
        return quantize((v * torch.rsqrt(v.pow(2).mean(-1, True) + 1e-5)).to(x.dtype) * gamma)

    return kernel


def silu_mul_then(quantize):
    def kernel(x):
        gate, up = x.float().tensor_split(2, dim=-1)
        return quantize((torch.nn.functional.silu(gate) * up).to(x.dtype))

    return kernel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "fused", "options"),
    [("rmsnorm", rmsnorm_then, {"factor_dtype": "input"}), ("silu_mul", silu_mul_then, {})],
)
def test_inside_a_fused_contract(operation, fused, options):
    def verdict(quantize, only):
        declared = {"recipe": "fp8_1x128", "intermediate_dtype": "input", **BF16, **options}
        return check(fused(quantize), f"fused/{operation}_quantize", only=only, **declared)

    assert verdict(ordinary.per_group_fp8, ["values", *EDGES]).passed
    wrong_limit = Scaled(scale=lambda amax: amax.clamp(min=1e-10) / 224)
    assert causes_in(verdict(wrong_limit, "strides")) == {"limit=224"}
    assert failed(verdict(Scaled(scale_down=reciprocal_for_few_rows), "values"))


@pytest.mark.slow
def test_a_saved_failure_of_mixed_ways_still_fails_when_replayed_alone(tmp_path):
    (tmp_path / "mixes.py").write_text(
        "import torch\n"
        "def quantize(x):\n"
        "    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10)\n"
        "    scale = scale / 448 if len(x) >= 100 else scale * (1 / 448)\n"
        "    return (x.float() / scale).to(torch.float8_e4m3fn), scale\n"
    )
    claim = "mixes.py:quantize", "--contract", "quantize/fp8_row", "--set", "dtypes=bfloat16"
    done = forked("check", *claim, "-k", "shapes", "-n", 1, "--out", "report", cwd=tmp_path)
    assert "changes its way" in done.stdout
    (saved,) = (tmp_path / "report" / "failures").iterdir()
    assert forked("replay", saved, cwd=tmp_path).returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale_down", "status"), [(by_reciprocal, 0), (reciprocal_for_few_rows, 1)]
)
def test_verify_reads_the_way_from_the_exported_probes(scale_down, status, tmp_path):
    skipped = [f"--skip={name}" for name in ("exhaustive", "shapes")]
    done = forked(
        "export", GROUPS, "--out", "cases", "--set", "dtypes=bfloat16", *skipped, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    for path in (tmp_path / "cases" / "inputs").iterdir():
        codes, scales = Scaled(scale_down=scale_down)(load_file(path)["x"])
        save_file({"codes": codes, "scales": scales}, tmp_path / "cases" / "outputs" / path.name)
    done = forked("verify", "cases", cwd=tmp_path)
    assert done.returncode == status, done.stdout + done.stderr
    assert ("changes its way" in done.stdout) == bool(status)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rounding": "stochastic"}, "choose a library's recipe"),
        ({"outputs": ["codes"]}, "outputs lacks scales"),
        ({"amax_min": "none"}, "amax_min is 'none'"),
    ],
)
def test_bad_options(keywords, message):
    with pytest.raises(ref.InputError, match=message):
        check(Scaled(), GROUPS, **keywords)


def test_explain_lists_the_ways():
    ways = dict(get_contract(GROUPS).explain())["Ways"]
    assert {"scale = amax * (1 / 448)", "code = div_full(x, scale)"} <= set(ways)
