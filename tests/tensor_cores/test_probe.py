"""The probe's inference, on simulated chips and on what an H100 answered."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
from command import ROOT

from bitparity import reference as ref
from bitparity.conformance.cli.measuring import run_probe
from bitparity.conformance.tools.probe import recording
from bitparity.conformance.tools.probe.findings import findings_of, fit, read, trials_of
from bitparity.device.ops.single_instructions import instructions_of
from bitparity.device.runtime.targets import get_target
from bitparity.reference.base.errors import InputError
from bitparity.reference.gemm.accumulations import Accumulation, accumulation

H100 = ROOT / "tests/data/probe_h100.npz"
INSTRUCTIONS = {each.name: each for name in ("sm_90a", "sm_100a") for each in instructions_of(name)}


@dataclass
class Simulated:
    matrix: object = None
    scalar: object = None


def h100():
    with recording.opened(H100) as saved:
        return saved


def following(model):
    return Simulated(matrix=lambda _, a, b, c: ref.matmul(a, b, model, c=c))


def recorded(chip, name):
    return recording.record(chip, [INSTRUCTIONS[name]], {"gpu": "NVIDIA H100"})


def inferred(vectors, name):
    format = INSTRUCTIONS[name].subject
    trials = trials_of(vectors[name], format)
    with np.errstate(all="ignore"):
        reading = read(trials)
        return reading, fit(trials, reading, format)


@pytest.mark.parametrize(
    ("name", "model", "products", "bits"),
    [
        ("mma.sync fp16", "volta.mma_sync", 4, 23),
        ("mma.sync bf16", "ampere.mma_sync", 8, 24),
        ("mma.sync tf32", "ampere.mma_sync", 4, 24),
        ("mma.sync e4m3fn", "ada.mma_sync", 16, 13),
        ("mma.sync e4m3fn", "hopper.mma_sync_widened", 16, 25),
        ("mma.sync e5m2", "rtx_blackwell.mma_sync", 32, 25),
    ],
)
def test_a_known_chip_is_named_whatever_it_is_called(name, model, products, bits):
    reading, found = inferred(recorded(following(model), name).vectors, name)
    assert (reading.products, reading.fraction_bits) == (products, bits)
    assert model in found.names
    assert not {"hopper.wgmma", "hopper.mma_sync"} & set(found.names)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("wgmma e4m3fn", Accumulation(products=8, fraction_bits=17, result_bits=15)),
        ("wgmma e5m2", Accumulation(products=32, fraction_bits=14, result_bits=13)),
        ("wgmma e4m3fn", accumulation("hopper.wgmma", "fp8", flushes_subnormals=True)),
        ("wgmma e4m3fn", accumulation("hopper.wgmma", "fp8", result_rounding="nearest_even")),
        ("wgmma fp16", accumulation("hopper.wgmma", "fp16", term_rounding="down")),
        ("wgmma fp16", Accumulation(products=4, fraction_bits=31, term_rounding="nearest_even")),
        ("wgmma tf32", Accumulation(products=8, fraction_bits=26, result_rounding="up")),
        ("wgmma bf16", accumulation("hopper.wgmma", "bf16", floor=-128)),
        ("wgmma bf16", Accumulation(products=16, fraction_bits=20, adds_c_last=True)),
    ],
)
def test_an_unknown_chip_fits_no_model_and_its_parameters_are_recovered(name, model):
    chip = recorded(following(model), name)
    _, found = inferred(chip.vectors, name)
    assert found.names == ()
    assert found.custom == replace(model, name="custom", source="", evidence=Accumulation.evidence)
    (finding,) = findings_of(chip)
    assert not finding.is_known
    assert eval(finding.lines[-1].partition(": ")[2]) == found.custom


def test_a_chip_outside_the_family_of_models_gets_none():
    def adds_pairwise(_, a, b, c):
        with np.errstate(all="ignore"):
            terms = a.astype(np.float32)[:, None] * b.astype(np.float32)
            while terms.shape[-1] > 1:
                terms = terms[..., ::2] + terms[..., 1::2]
            return terms[..., 0] + c

    chip = recorded(Simulated(matrix=adds_pairwise), "mma.sync fp16")
    reading, found = inferred(chip.vectors, "mma.sync fp16")
    assert (reading.adds_c_last, reading.result_rounding) == (True, "nearest_even")
    assert (found.names, found.custom) == ((), None)
    assert "NO KNOWN MODEL FITS" in findings_of(chip)[0].lines[-1]


@pytest.mark.parametrize(
    ("name", "rounding", "overflow", "is_known"),
    [
        ("cvt.rn.satfinite.e2m1x2", "nearest_even", "saturate", True),
        ("cvt.rp.satfinite.ue8m0x2", "up", "saturate", True),
        ("cvt.rn.satfinite.e2m1x2", "ties_away", "saturate", False),
        ("cvt.rn.satfinite.e4m3x2", "nearest_even", "nonfinite", False),
        ("cvt.rn.bf16x2", "toward_zero", "nonfinite", False),
    ],
)
def test_a_conversion_is_described_and_held_to_its_name(name, rounding, overflow, is_known):
    def converts(instruction, x):
        codes = ref.encode(x, instruction.subject, rounding=rounding, overflow=overflow)
        return codes.astype(np.int32)

    (finding,) = findings_of(recorded(Simulated(scalar=converts), name))
    assert finding.lines[0].startswith(f"rounding {rounding}, overflow {overflow};")
    assert finding.is_known == is_known


@pytest.mark.parametrize(
    ("ulps", "said", "is_known"), [(0, "0.50 ulp", True), (3, "3.50 ulp", False)]
)
def test_an_approximation_is_measured_and_held_to_what_acceptance_allows(ulps, said, is_known):
    chip = Simulated(scalar=lambda _, x: (1 / x).view(np.int32) - ulps)
    (finding,) = findings_of(recorded(chip, "rcp.approx"))
    assert said in finding.lines[0]
    assert finding.is_known == is_known


def test_an_h100s_vectors_replay_without_it():
    saved = h100()
    for name, products, bits in [
        ("wgmma e4m3fn", 32, 13),
        ("wgmma bf16", 16, 25),
        ("mma.sync fp16", 16, 25),
    ]:
        reading, _ = inferred(saved.vectors, name)
        assert (reading.products, reading.fraction_bits) == (products, bits)
    findings = findings_of(saved)
    assert len(findings) == 20
    assert [finding.instruction for finding in findings if not finding.is_known] == []
    for finding in findings[:10]:
        assert f"fit hopper.{finding.instruction.split()[0].replace('.', '_')}" in finding.lines[-1]


def test_the_host_twin_fits_hoppers_model_and_its_file_replays(tmp_path, capsys):
    assert run_probe("host", tmp_path / "probe.npz", None) == 0
    said = capsys.readouterr().out
    assert "say nothing about a GPU" in said
    assert said.count("fit hopper.mma_sync") == 2
    assert run_probe("cuda", tmp_path / "unused", tmp_path / "probe.npz") == 0
    assert said.startswith(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["mma.sync fp16", "mma.sync bf16"])
def test_the_host_twin_gives_every_bit_that_the_h100_gave(name):
    twin, instruction = recording.TargetChip(get_target("host")), INSTRUCTIONS[name]
    for trials in trials_of(h100().vectors[name], instruction.subject).values():
        answers = twin.matrix(instruction, trials.a, trials.b, trials.c)
        np.testing.assert_array_equal(answers.view("u4"), trials.d.view("u4"))


def rewritten(path, header=None, **changed):
    with np.load(H100) as stored:
        arrays = {key: stored[key] for key in stored if key.startswith("wgmma e4m3fn:")}
        fields = json.loads(stored["header"].tobytes())
    fields["instructions"] = [i for i in fields["instructions"] if i["name"] == "wgmma e4m3fn"]
    for name, change in changed.items():
        key = f"wgmma e4m3fn:{name.replace('__', '.')}"
        arrays[key] = change(arrays[key])
    text = json.dumps(fields | (header or {})).encode()
    np.savez(path / "changed.npz", header=np.frombuffer(text, np.uint8), **arrays)
    return path / "changed.npz"


def test_one_wrong_answer_is_enough_to_fit_no_model(tmp_path, capsys):
    def with_one_bit_flipped(d):
        d[3, 7] ^= 1
        return d

    path = rewritten(tmp_path, gaussian__d=with_one_bit_flipped)
    assert run_probe("cuda", tmp_path / "unused", path) == 1
    assert "the nearest, hopper.wgmma, gives 3,990 of 3,991" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"header": {"version": 2}}, "has version 2.*upgrade"),
        ({"header": {"instructions": []}}, "cannot be read"),
        ({"alignment__d": lambda d: d[:5]}, "cannot be read"),
        ({"wide__a": lambda a: a.astype("u2")}, "cannot be read"),
        ({"wide__a": lambda a: np.tile(a, (1000, 1))}, "cannot be read"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        run_probe("cuda", tmp_path / "unused", rewritten(tmp_path, **changes))


def test_other_files_are_refused(tmp_path):
    for path in (ROOT / "README.md", ROOT / "tests/data/popxl.npz", tmp_path / "missing.npz"):
        with pytest.raises(InputError, match="cannot be read as a probe's vectors"):
            run_probe("cuda", tmp_path / "unused", path)
    with pytest.raises(InputError, match="is a folder"):
        run_probe("host", tmp_path, None)
