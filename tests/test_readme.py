"""The README's figures are those of the stored records."""

import re

import recording
from pages import ROOT

README = " ".join((ROOT / "README.md").read_text().split())


def rows_of(name):
    return recording.load()[name].rows


def test_the_real_libraries():
    # tests/reports/test_matrix.py holds that page to the libraries' records.
    page = (ROOT / "docs/side-by-side.md").read_text()
    kernels, passing, confirmed = (
        sum(map(int, re.findall(r"\d+", re.search(rf"^\| {row} \|(.*)", page, re.MULTILINE)[1])))
        for row in ("Kernels", "… that pass", "… with a confirmed defect")
    )
    assert f"It has checked {kernels} kernels" in README
    assert f"{passing} pass, and {confirmed} have a defect that was confirmed" in README


def test_the_unseen_faults():
    row, held_out = map(rows_of("unseen-faults").get, ("All", "Of those, held-out kernels"))
    caught = row["Mutants"] - row["Missed"] - row["bitparity crashed or hung"]
    assert (
        f"Of {row['Mutants']:,} mechanical edits that change a correct kernel's output, it catches "
        f"{caught:,} and points at the edited step for "
        f"{100 * row['Cause at the edited step'] // row['Mutants']}%, or "
        f"{100 * held_out['Cause at the edited step'] // held_out['Mutants']}% on kernels"
    ) in README


def test_the_reported_faults():
    count = {name: row["Faults"] for name, row in rows_of("reported-faults").items()}
    assert (
        f"on {count['Tried']} taken from public bug reports, it caught {count['Caught']} and "
        f"gave the mechanism of {count['Given their mechanism']}."
    ) in README


def test_the_comparison_with_assert_close():
    right, wrong = (rows_of("torch-references")[row] for row in ("Right kernels", "Faults"))
    assert (
        f"it catches {wrong['bitparity fails']} of {wrong['Tried']} planted faults and fails "
        f"{right['bitparity fails']} of {right['Tried']} right kernels. `assert_close`, at vLLM's "
        f"tolerances, catches {wrong['`assert_close` fails']} and fails "
        f"{right['`assert_close` fails']}."
    ) in README


def test_the_speed():
    check = rows_of("time-to-verdict")["`bitparity check examples/torch_mxfp4.py`"]
    assert f"takes {check['CPU time']} of CPU time" in README
    run = {name: row["Figure"] for name, row in rows_of("standard-run").items()}
    assert (
        f"{run['Checks that passed']:,} checks of bitparity's own kernels in {run['Wall clock']}"
    ) in README
