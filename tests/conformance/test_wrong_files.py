"""A wrong file is told what it is, and macOS's files beside the right ones change nothing."""

import gzip
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from command import write_green_report
from safetensors.torch import save_file

from bitparity.conformance.inputs.tensors import stored_tensors
from bitparity.reference import InputError
from bitparity.reports import read_record
from bitparity.reports.views import files

APPLE_DOUBLE = b"\0\x05\x16\x07\0\x02\0\0Mac OS X        " + bytes(4000)
INDEX = {"metadata": {"total_size": 8}, "weight_map": {"w": "model.safetensors"}}
WEIGHTS = {"w": torch.ones(2)}
WRONG = {
    "model.pt": (lambda p: torch.save(WEIGHTS, p), "a PyTorch checkpoint.*save_file"),
    "old.bin": (
        lambda p: torch.save(WEIGHTS, p, _use_new_zipfile_serialization=False),
        "a PyTorch checkpoint",
    ),
    "renamed.safetensors": (lambda p: torch.save(WEIGHTS, p), "a PyTorch checkpoint"),
    "model.safetensors.index.json": (
        lambda p: p.write_text(json.dumps(INDEX, indent=2)),
        "the index of a model's shards; give the folder",
    ),
    "config.json": (lambda p: p.write_text('{"vocab_size": 8}'), "JSON; give a .safetensors"),
    "x.npy": (lambda p: np.save(p, np.ones(2)), "a NumPy file"),
    "x.npz": (lambda p: np.savez(p, x=np.ones(2)), "a NumPy file"),
    "model.gguf": (lambda p: p.write_bytes(b"GGUF\3" + bytes(40)), "a GGUF model"),
    "cloned.safetensors": (
        lambda p: p.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
        "a Git LFS pointer.*git lfs pull",
    ),
    "saved.safetensors": (lambda p: p.write_text("<!DOCTYPE html><p>Sign in"), "a web page"),
    "model.safetensors.gz": (lambda p: p.write_bytes(gzip.compress(b"x")), "a compressed file"),
    "nothing.safetensors": (lambda p: p.touch(), "empty"),
    "._model.safetensors": (lambda p: p.write_bytes(APPLE_DOUBLE), "macOS's metadata"),
}


def add_litter(folder):
    for path in list(folder.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(APPLE_DOUBLE)
    (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")


@pytest.mark.parametrize("name", WRONG)
def test_tensors_says_what_a_wrong_file_is(tmp_path, name):
    write, words = WRONG[name]
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} is {words}"):
        stored_tensors(str(tmp_path / name))


def test_a_pickle_is_not_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "model.pt").write_bytes(pickle.dumps(Touches()))
    with pytest.raises(InputError, match="pickle"):
        stored_tensors(str(tmp_path / "model.pt"))
    assert not (tmp_path / "ran").exists()


def test_a_folder_of_checkpoints_is_told_so(tmp_path):
    torch.save(WEIGHTS, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text("{}")
    add_litter(tmp_path)
    with pytest.raises(InputError, match=r"/pytorch_model.bin is a PyTorch checkpoint"):
        stored_tensors(str(tmp_path))


def test_a_cut_file_whose_length_begins_like_a_pickle_is_only_damaged(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes((0x280).to_bytes(8, "little") + b'{"w":')
    with pytest.raises(InputError, match="is damaged"):
        stored_tensors(str(tmp_path / "cut.safetensors"))


def test_a_missing_checkpoint_is_not_taken_for_a_models_name():
    with pytest.raises(InputError, match="does not exist"):
        stored_tensors("weights/absent.pt")


def test_a_model_that_came_from_a_mac_reads_as_it_did(tmp_path):
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(INDEX))
    add_litter(tmp_path)
    assert [(each.path.name, each.name) for each in stored_tensors(str(tmp_path))] == [
        ("model.safetensors", "w")
    ]


def test_records_that_came_from_a_mac_read_as_they_did(call, tmp_path):
    stored = (write_green_report(tmp_path / "runs/old") / "results.json").read_bytes()
    (tmp_path / "runs/new.json.gz").write_bytes(gzip.compress(stored))
    add_litter(tmp_path / "runs")
    status, printed = call("report", "runs")
    assert (status, "2 of 2 records conform" in printed) == (0, True)


def test_an_export_that_went_through_a_mac_verifies(call, tmp_path):
    (tmp_path / "cases").mkdir()
    add_litter(tmp_path / "cases")
    skipped = [f"--skip={check}" for check in ("sizes", "shapes", "exhaustive")]
    assert call("export", "cast/e5m2", "--set=dtypes=float16", "--out=cases", *skipped)[0] == 0
    shutil.copytree(tmp_path / "cases/expected", tmp_path / "cases/outputs", dirs_exist_ok=True)
    add_litter(tmp_path / "cases")
    assert call("verify", "cases")[0] == 0


@pytest.mark.parametrize(("name", "words"), [("index.html", "a web page"), ("junit.xml", "XML")])
def test_a_view_in_place_of_its_record_is_told_so(tmp_path, name, words):
    with pytest.raises(InputError, match=f"it is {words}; give the results.json"):
        read_record(write_green_report(tmp_path) / name)


def test_a_compressed_record_that_is_cut_or_too_large_is_refused(tmp_path, monkeypatch):
    stored = gzip.compress((write_green_report(tmp_path) / "results.json").read_bytes())
    (tmp_path / "cut.json.gz").write_bytes(stored[:-20])
    with pytest.raises(InputError, match="ended before"):
        read_record(tmp_path / "cut.json.gz")
    (tmp_path / "whole.json.gz").write_bytes(stored)
    monkeypatch.setattr(files, "MOST_BYTES", len(stored))
    with pytest.raises(InputError, match="larger than the limit"):
        read_record(tmp_path / "whole.json.gz")
