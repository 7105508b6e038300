"""What a release has stored opens in every later one."""

import gzip
import json
import shutil

import jsonschema
import pytest
from command import ROOT
from sample_results import sample_record

from bitparity.conformance.adapters.loading import load_kernels
from bitparity.conformance.calling.frameworks import tensor_from
from bitparity.conformance.engine import saved
from bitparity.conformance.engine.matching import assert_matches
from bitparity.reference import InputError
from bitparity.reports import read_record
from bitparity.reports.model.record import SCHEMA

RECORDS = ROOT / "tests/data/records"
PUBLISHED = (ROOT / "docs/results.schema.json").read_text()


def is_within(old, new):
    if isinstance(old, dict):
        return all(is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.mark.parametrize("schema", range(1, SCHEMA + 1))
def test_a_record_of_each_schema_opens_whole(schema, call, tmp_path):
    folder = RECORDS / f"schema-{schema}"
    status, printed = call("report", folder, "--out", "again")
    assert (status, "ties round away from zero" in printed) == (1, True)
    old, new = (json.loads((f / "results.json").read_text()) for f in (folder, tmp_path / "again"))
    assert is_within(old, new)
    for failure in (folder / "failures").iterdir():
        assert (tmp_path / "again/failures" / failure.name).read_bytes() == failure.read_bytes()
    assert call("diff", folder, "again")[0] == 0


def test_a_saved_failure_of_version_1_still_fails_its_kernel():
    (path,) = (RECORDS / "schema-1/failures").glob("*my_quantize-values-*")
    header, inputs = saved.load(path)
    (kernel,) = load_kernels(str(ROOT / "examples" / header.origin), None, {})
    x = tensor_from(inputs["x"])
    assert x[0, 15] == -0.15625
    with pytest.raises(AssertionError, match="ties round away"):
        assert_matches(header.contract, x, kernel.function(x), **header.options)


def test_the_published_schema_is_current_and_describes_records_old_and_new(call):
    assert call("schema")[1] == PUBLISHED, "run: bitparity schema > docs/results.schema.json"
    validator = jsonschema.Draft202012Validator(json.loads(PUBLISHED))
    validator.check_schema(validator.schema)
    validator.validate(json.loads((RECORDS / "schema-1/results.json").read_text()))
    new = sample_record().model_dump(mode="json", by_alias=True)
    validator.validate(new)
    new["results"][0]["status"] = "fine"
    assert not validator.is_valid(new)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot be read"),
        ("[]", "give the results.json"),
        ('{"schema": 2}', "upgrade bitparity"),
        ('{"schema": 1}', "damaged at environment"),
    ],
)
def test_a_damaged_or_newer_record_is_named(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_record(tmp_path)


def test_a_record_cannot_have_other_files_copied(call, tmp_path):
    folder = shutil.copytree(RECORDS / "schema-1", tmp_path / "theirs")
    (tmp_path / "private.npz").write_text("private")
    (folder / "failures/link.npz").symlink_to(tmp_path / "private.npz")
    record = read_record(folder)
    record.results[0].failure.saved_as = "../private.npz"
    record.results[1].failure.saved_as = "failures/link.npz"
    (folder / "results.json").write_text(record.model_dump_json(by_alias=True))
    assert "lacks 2 saved failures" in call("report", folder, "--out", "mine/report")[1]
    assert all(path.read_bytes() != b"private" for path in (tmp_path / "mine").rglob("*.npz"))


def test_the_sample_record_of_an_h100_renders(call, tmp_path):
    stored = gzip.decompress((ROOT / "examples/h100-standard.json.gz").read_bytes())
    (tmp_path / "results.json").write_bytes(stored)
    status, printed = call("report", tmp_path)
    assert (status, "7,687 pass" in printed) == (0, True)
    assert "NVIDIA H100" in (tmp_path / "index.html").read_text()
