import pytest
import torch
from command import statuses

from bitparity.conformance import check
from bitparity.conformance.engine.known import SHIPPED, load_known_failures
from bitparity.reference import InputError
from zoo import parts
from zoo.cast_faults import e4m3_without_saturation

ENTRY = """version = 1
[[known]]
contract = "cast/*"
kernel = "acme"
check = "boundaries"
pin = "overflow=nonfinite"
reason = "It does not saturate."
"""


@pytest.fixture
def status_under(tmp_path):
    def run(kernel, text=ENTRY, encoding="utf-8"):
        (tmp_path / "known.toml").write_bytes(text.encode(encoding))
        verdict = check(
            kernel,
            "cast/e4m3fn",
            name="acme",
            only="boundaries",
            dtypes="float32",
            known_failures=tmp_path / "known.toml",
        )
        return statuses(verdict.results)["boundaries"], verdict

    return run


def test_the_known_fault_does_not_fail_the_run(status_under):
    status, verdict = status_under(e4m3_without_saturation)
    assert (status, verdict.passed) == ("xfail", True)


def test_a_new_fault_in_the_same_check_does(status_under):
    for kernel in (lambda x: e4m3_without_saturation(x.bfloat16()), lambda x: parts.e4m3(x.half())):
        status, verdict = status_under(kernel)
        assert status == "fail"
        assert "not the known failure" in str(verdict)


def test_a_fixed_one_is_reported(status_under):
    status, verdict = status_under(parts.e4m3)
    assert status == "xpass"
    assert "remove the known failure: It does not saturate." in str(verdict)


@pytest.mark.slow
def test_an_unexplained_failure_is_pinned_to_its_bits(status_under):
    def flipping(bit):
        return lambda x: torch.where(
            parts.e4m3(x).roll(1) % 23 == 7, parts.e4m3(x) ^ bit, parts.e4m3(x)
        )

    _, verdict = status_under(flipping(2))
    pin = verdict.results[0].pin
    assert f"Pin: {pin}" in str(verdict)
    text = ENTRY.replace("overflow=nonfinite", pin)
    assert [status_under(flipping(bit), text)[0] for bit in (2, 4)] == ["xfail", "fail"]


@pytest.mark.parametrize(
    ("condition", "status"),
    [
        ('versions = {numpy = ">=2"}', "xfail"),
        ('versions = {numpy = "2"}', "xfail"),
        ('versions = {numpy = "<2"}', "fail"),
        ('versions = {not-installed = ">=0"}', "fail"),
        ('gpu = "*H100*"', "fail"),
        ('options = {rounding = "up"}', "fail"),
        ('options = {rounding = "nearest_even"}', "xfail"),
    ],
)
def test_an_entry_can_be_narrowed(status_under, condition, status):
    assert status_under(e4m3_without_saturation, ENTRY + condition)[0] == status


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(status_under, encoding):
    assert (
        status_under(e4m3_without_saturation, ENTRY.replace("\n", "\r\n"), encoding)[0] == "xfail"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY.replace("reason", "raeson"), "entry 1: unknown key 'raeson'. Did you mean 'reason'"),
        (ENTRY.replace("pin =", "#"), "entry 1: pin: Field required"),
        (ENTRY.replace("boundaries", "boundary"), "Did you mean 'boundaries'"),
        (ENTRY.replace("version = 1", ""), "start it with `version = 1`"),
        (ENTRY.replace("version = 1", "version = 2"), "this release reads version 1"),
        (ENTRY + 'versions = {torch = "new"}', "no version range"),
        (ENTRY + "[[", "not valid TOML"),
        (ENTRY + "#" * 2**20, "limit of 1 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(status_under, text, message):
    with pytest.raises(InputError, match=message):
        status_under(parts.e4m3, text)


def test_shipped_entries_name_the_versions_that_they_were_seen_in():
    entries = load_known_failures(SHIPPED)
    assert entries
    assert all(entry.versions for entry in entries)
