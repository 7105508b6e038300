"""How a run ends in the terminal."""

import os
from pathlib import Path

import pytest
from sample_results import HOSTILE, record_of, results_of, sample_record

from bitparity.conformance import check
from bitparity.reports.model.record import Scope, Shards
from bitparity.reports.views.terminal import render_terminal

KERNELS = """
import torch
from bitparity.conformance import implements

@implements("cast/e5m2", dtypes=["float32"], skip=["sizes"])
def right(x):
    return x.to(torch.float8_e5m2)

@implements("cast/e5m2", dtypes=["float32"])
def twice_rounded(x):
    return x.to(torch.bfloat16).to(torch.float8_e5m2)
"""


def ending(record):
    return render_terminal(record, Path("out")).split("\n")


def run_pytest(folder, capsys, pattern):
    (folder / f"test_{folder.name}.py").write_text(KERNELS)
    alone = f"--rootdir={folder}", "-c", os.devnull, "-p", "no:cacheprovider"
    pytest.main([str(folder), *alone, "-k", pattern])
    return capsys.readouterr().out.partition("= bitparity =")[2]


def test_plain_pytest_sets_what_does_not_apply_apart_from_what_was_left_out(tmp_path, capsys):
    printed = run_pytest(tmp_path, capsys, "right and (tiny or sizes or streams or tensors)")
    assert (
        "Does not apply: tensors (no tensors were given)\n"
        "Not tested:\n"
        "  22 checks were left out by -k right and (tiny or sizes or streams or tensors)\n"
        "  sizes: skipped as the kernel declares\n"
        "  streams: it needs a GPU\n"
        "\n"
        "Conforms: 1 pass, 1 needs a GPU, 1 skipped; "
    ) in printed
    assert "\nNext: run the other 22 checks too, without -k.\n" in printed


def test_without_a_saved_input_the_next_step_selects_the_failing_check(tmp_path, capsys):
    printed = run_pytest(tmp_path, capsys, "twice_rounded and boundaries")
    assert "try it with: -k cast/e5m2:twice_rounded:boundaries\n" in printed


def test_views_do_not_apply_to_a_kernel_that_gets_copies():
    jax = pytest.importorskip("jax")

    def cast(x):
        return x.astype(jax.numpy.float8_e5m2)

    verdict = check(cast, "cast/e5m2", framework="jax", only=["strides", "large"])
    assert str(verdict).split("\n")[:3] == [
        "Does not apply: strides (a jax kernel gets copies of its inputs)",
        "Not tested:",
        "  large: it needs a GPU",
    ]


def test_a_reason_that_is_new_and_a_part_that_was_left_out_count_as_not_tested():
    record = sample_record("right", "refuses")
    record.results[2].reason = "the moon is full"
    record.results[0].left_out = ["wide rows"]
    lines = ending(record)
    assert lines[lines.index("Not tested:") + 1 :][:3] == [
        "  streams (1 check): the moon is full",
        "  values (1 check), in part: wide rows",
        "  strides (1 check), in part: some shapes, which it refuses",
    ]
    assert lines[-2].startswith("Conforms: 1 unsupported, 2 pass, 1 skipped; ")


def test_a_failure_ends_in_the_verdict_and_its_replay():
    record = sample_record("right", "tail", "ties")
    record.results[3].failure.saved_as = "failures/a b.npz"
    verdict, step = ending(record)[-2:]
    assert verdict.startswith("Does not conform: 2 fail, 2 pass, 1 needs a GPU; ")
    assert step == "Next: fix tail, then try it with: bitparity replay 'out/failures/a b.npz'"
    assert 'or declare rounding="ties_away" if you meant it' in ending(sample_record("ties"))[-1]
    assert "\x1b" not in ending(sample_record(HOSTILE))[-1]


@pytest.mark.parametrize(
    ("chosen", "of_result", "of_record", "profile", "words"),
    [
        (slice(2), {}, {"complete": False}, "quick", "run it again, to its end"),
        (slice(2), {}, {"shards": Shards(count=2, held=[1], places=[0, 1])}, "quick", "shards"),
        (slice(2, 3), {}, {}, "quick", "since nothing was compared"),
        (slice(2), {"status": "xpass"}, {}, "quick", "remove the known failures"),
        (slice(3), {}, {"scope": Scope(selected=3, deselected=1, digest="")}, "quick", "other 1"),
        (slice(3), {}, {}, "quick", 'declare device="cuda"'),
        (slice(3), {"target": "host"}, {}, "quick", "on a machine with a GPU"),
        (slice(2), {}, {}, "quick", "--profile standard"),
        (slice(2), {}, {}, "standard", "bitparity diff"),
    ],
)
def test_the_next_step_is_what_most_limits_the_verdict(
    chosen, of_result, of_record, profile, words
):
    results = [result.model_copy(update=of_result) for result in results_of("right")[chosen]]
    assert words in ending(record_of(results, profile=profile).model_copy(update=of_record))[-1]


def test_many_exact_kernels_share_one_line_and_a_loose_one_is_named():
    values = results_of("right")[0]
    record = record_of([values.model_copy(update={"id": f"a/b:k{n}:values"}) for n in range(6)])
    for result in record.results:
        for output in result.outputs:
            output.open = 0
    assert sum("allowed code" in line for line in ending(record)) == 1
    record.results[4].outputs[0].open = values.elements // 2
    assert [line[:22] for line in ending(record) if "allowed code" in line] == [
        "a/b:k4: 50.000% of the",
        "50.000% or more of eac",
    ]


def test_many_refusals_crowd_out_no_known_failure_that_now_passes():
    record = sample_record(*["refuses"] * 12, "right")
    record.results[12].status = "xpass"
    lines = ending(record)
    assert [line.split()[0] for line in lines[1:5]] == ["XPASS", *["UNSUPPORTED"] * 3]
    assert lines[5] == "... and 9 more that are unsupported."
