"""A model that lacks a shard is refused, not checked in part."""

import json
from fnmatch import fnmatch

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from bitparity.conformance.inputs.tensors import stored_tensors
from bitparity.reference import InputError

INDEX = "model.safetensors.index.json"
NUMBERED = [f"model-{n:05}-of-00003.safetensors" for n in (1, 2, 3)]
NAMED = ["embeddings.safetensors", "layers.safetensors", "head.safetensors"]


def save_model(folder, shards, index):
    folder.mkdir(parents=True)
    for number, name in enumerate(shards):
        save_file({f"w{number}": torch.ones(2)}, folder / name)
    if index:
        weight_map = {f"w{number}": name for number, name in enumerate(shards)}
        (folder / index).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("lost", range(3))
@pytest.mark.parametrize(
    ("shards", "index"),
    [(NAMED, INDEX), (NAMED, "unet.safetensors.index.fp16.json"), (NUMBERED, None)],
)
def test_a_missing_shard_is_named(tmp_path, shards, index, lost):
    for name in ("whole", "cut"):
        save_model(tmp_path / name / "text_encoder", shards, index)
    (tmp_path / "cut/text_encoder" / shards[lost]).unlink()
    assert len(stored_tensors(str(tmp_path / "whole"))) == 3
    with pytest.raises(InputError, match=f"lacks 1 of its 3 shards, first .*{shards[lost]}"):
        stored_tensors(str(tmp_path / "cut"))
    assert len(stored_tensors(str(tmp_path / "cut/text_encoder" / shards[lost - 1]))) == 1


@pytest.mark.parametrize("numbers", [(0, 1), (0, 1, 2)])
def test_shards_may_be_counted_from_zero(tmp_path, numbers):
    save_model(tmp_path / "model", [f"model-{n:05}-of-00002.safetensors" for n in numbers], INDEX)
    assert len(stored_tensors(str(tmp_path / "model"))) == len(numbers)


@pytest.mark.parametrize("text", ["{", "[]", "{}", '{"weight_map": {"w": 1}}'])
def test_a_damaged_index_is_named(tmp_path, text):
    save_model(tmp_path / "model", NAMED, None)
    (tmp_path / "model" / INDEX).write_text(text)
    with pytest.raises(InputError, match=f"{INDEX} is damaged"):
        stored_tensors(str(tmp_path / "model"))


def test_a_download_brings_the_index_along(tmp_path, monkeypatch):
    save_model(tmp_path / "model", NAMED, INDEX)
    (tmp_path / "model" / NAMED[1]).unlink()

    def download(name, allow_patterns):
        for path in list((tmp_path / "model").iterdir()):
            if not any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                path.unlink()
        return tmp_path / "model"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(InputError, match=NAMED[1]):
        stored_tensors("somebody/cut-model")
