"""`bitparity inspect`, on small models that are built here."""

import csv
import json
import math
import os
import re
import sys

import pytest
import tokenizers
import torch
import transformers
from command import ROOT, assert_says_incomplete
from policies import in_float64, policy_text
from safetensors.torch import load_file

from bitparity import reference as ref
from bitparity.conformance.cli.commands import run_command
from bitparity.conformance.policy import Policy
from bitparity.conformance.policy.survey import Survey
from bitparity.conformance.policy.text_models import TextModel, text_from
from bitparity.reports.views.files import read_record, write_report
from bitparity.reports.views.inspection_page import histogram

WORDS = ["[UNK]", "[MASK]", *["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]]
TEXT = " ".join(WORDS[2:] * 4)
SMALL = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "GPT2LMHeadModel": ({}, "the next token"),
    "BertForMaskedLM": ({"intermediate_size": 32}, "masked tokens"),
    "BertModel": ({"intermediate_size": 32}, "the output's mean square"),
    "T5ForConditionalGeneration": ({"d_ff": 32, "decoder_start_token_id": 0}, "copying the text"),
}


def save_model(folder, kind="GPT2LMHeadModel"):
    torch.manual_seed(0)
    make = getattr(transformers, kind)
    make(make.config_class(**SMALL, **MODELS[kind][0])).save_pretrained(folder)
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, mask_token="[MASK]"
    ).save_pretrained(folder)


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["bitparity", "inspect", *map(str, arguments)])
        return run_command(), "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "model")
    return call


def stored(tmp_path):
    return json.loads((tmp_path / "bitparity-report" / "inspection.json").read_text())


def test_the_page_and_its_files_hold_what_passed_through_the_model(call, tmp_path):
    logs = {"tensors": "activation", "stats": "max", "freq": 2}
    (tmp_path / "<b>.yaml").write_text(policy_text({"layer_types": "c_fc"}, LogTensorStats=logs))
    (tmp_path / "text.txt").write_text(TEXT, "utf-16")
    status, printed = call(
        *("model", "--policy", "<b>.yaml", "--text", "text.txt", "--length", 12),
        *("--compare", "MXFP4.floor", "--compare", "mxfp8", "--save-tensors", "saved"),
    )
    assert status == 0, printed
    report, seen = tmp_path / "bitparity-report", stored(tmp_path)
    saved = {
        k: v
        for path in (tmp_path / "saved").glob("*.safetensors")
        for k, v in load_file(path).items()
    }
    assert (seen["schema"], seen["facts"]["text"], len(saved)) == (1, "36 tokens", 5 * 3)
    assert seen["losses"]["under the policy"] == seen["losses"]["unquantised"]

    def harm(tensor):
        outcome = tensor["outcomes"][0]
        return outcome["error"] + outcome["statistics"]["nonzero_underflows%"]

    worst = [max(map(harm, layer["tensors"])) for layer in seen["layers"]]
    assert worst == sorted(worst, reverse=True)
    for layer in seen["layers"]:
        weight, x = layer["tensors"][1], saved[f"{layer['name']}.weight@0"]
        restored = torch.from_numpy(ref.dequantize(ref.quantize(x.numpy(), "mxfp4.floor")))
        assert weight["statistics"] == pytest.approx(in_float64(x))
        assert weight["outcomes"][0]["error"] == pytest.approx(
            100 * (restored - x).norm() / x.norm()
        )
        assert weight["exponents"]["-7"] == ((x.abs() >= 2**-7) & (x.abs() < 2**-6)).sum()

    rows = list(csv.DictReader((report / "statistics.csv").read_text().splitlines()))
    assert [row["step"] for row in rows] == ["0", "2"]
    assert float(rows[0]["value"]) == saved["transformer.h.0.mlp.c_fc.activation@0"].max()
    page = (report / "inspection.html").read_text()
    assert page == (report / "index.html").read_text()
    assert "&lt;b&gt;.yaml" in page
    assert page.count("<svg") == 15
    assert re.findall('class="layer">([^<]+)', page)[:15:3] == [n["name"] for n in seen["layers"]]


@pytest.mark.parametrize("kind", list(MODELS)[1:])
def test_other_kinds_of_model_have_a_loss(call, tmp_path, kind):
    save_model(tmp_path / kind, kind)
    status, printed = call(kind, "--text", TEXT, "--recipe", "mxfp8", "--compare", "mxfp8")
    assert status == 0, printed
    seen = stored(tmp_path)
    assert seen["facts"]["loss"] == MODELS[kind][1]
    assert 0 < abs(seen["losses"]["mxfp8"] - seen["losses"]["unquantised"]) < 0.5


def test_each_sequence_gets_the_tokenizers_special_tokens(call):
    model = TextModel.load("model", torch.device("cpu"), None)
    model.tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="[UNK] $A [MASK]", special_tokens=[("[UNK]", 0), ("[MASK]", 1)]
    )
    runs = model.sequences("the quick brown fox jumps", 5)
    assert [run.tolist() for run in runs] == [[[0, 2, 3, 4, 1]], [[0, 5, 6, 1]]]


def test_delayed_scaling_starts_with_a_history(call, tmp_path):
    compared = "--compare", "fp8_delayed_scaling", "--compare", "fp8_current_scaling"
    assert call("model", "--text", TEXT, *compared)[0] == 0
    for layer in stored(tmp_path)["layers"]:
        for delayed, current in (tensor["outcomes"] for tensor in layer["tensors"]):
            assert delayed["error"] == current["error"]


def test_a_faulty_kernel_fails_on_live_tensors_and_the_page_joins_a_report(call, tmp_path):
    arguments = "model", "--text", TEXT, "--compare", "mxfp8", "--dtype", "bf16", "--kernel"
    status, printed = call(*arguments, ROOT / "examples" / "faulty_mxfp4.py")
    assert status == 1
    assert "from the activation of transformer.h.0.attn.c_attn at step 0" in printed
    assert "ties round away from zero" in printed
    report = tmp_path / "bitparity-report"
    record = read_record(report / "live-check")
    assert (report / "live-check" / record.results[0].failure.saved_as).is_file()

    write_report(record, report)
    assert 'href="inspection.html"' in (report / "index.html").read_text()
    assert call(*arguments, ROOT / "examples" / "torch_mxfp4.py")[0] == 0
    assert read_record(report) == record
    assert 'href="inspection.html"' in (report / "index.html").read_text()
    assert 'href="index.html"' in (report / "inspection.html").read_text()


def test_a_policy_without_effect_is_pointed_out(call, tmp_path):
    logs = {"tensors": "weight", "stats": "max", "start_step": 100}
    (tmp_path / "p.yaml").write_text(
        policy_text({"layer_types": ["mlp", "qkv"]}, LogTensorStats=logs)
    )
    arguments = "model", "--policy", "p.yaml", "--text", TEXT, "--compare", "mxfp8"
    printed = call(*arguments)[1]
    assert "'qkv' in layer_types matches no linear layer" in printed
    assert "logged nothing in steps 0 to 0" in printed
    assert "logged nothing" not in call(*arguments, "--first-step", 100)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model", "--policy", "gone.yaml"], "gone.yaml cannot be read"),
        (["model", "--text", "gone.txt"], "text is 'gone.txt', which is no file"),
        (["model", "--text", ""], "text gives 0 tokens"),
        (["model", "--length", 5000], "the model takes at most 1024 tokens"),
        (["model", "--recipe", "mxfp9"], "Did you mean 'mxfp8'?"),
        (["model", "--contract", "cast/bf16"], "name one with --kernel"),
        (["./gone"], "model is './gone', which transformers cannot load"),
    ],
)
def test_a_wrong_call_gets_one_message(call, arguments, message):
    status, printed = call(*arguments)
    assert status == 2
    assert message in printed


def test_a_model_that_lacks_a_shard_is_refused(call, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    (tmp_path / "model/model.safetensors").unlink()
    model.save_pretrained("model", max_shard_size="50KB")
    lost = sorted((tmp_path / "model").glob("*.safetensors"))[1]
    lost.unlink()
    status, printed = call("model", "--text", TEXT)
    assert (status, lost.name in printed) == (2, True)


def test_a_live_check_that_fails_to_run_leaves_no_verdict_and_files_no_path(call, tmp_path):
    kernel = "--kernel", f"{ROOT}/examples/torch_mxfp4.py"
    assert call(tmp_path / "model", "--text", TEXT, "--compare", "mxfp8", *kernel)[0] == 0
    out = tmp_path / "bitparity-report"
    assert stored(tmp_path)["model"] == "model"
    assert "Conforms" in (out / "index.html").read_text()
    assert call("./gone", *kernel)[0] == 2
    assert_says_incomplete(out / "live-check")
    assert not list(out.glob("*.html"))


def test_a_model_that_needs_more_than_text_gets_one_message(call, monkeypatch):
    monkeypatch.setattr(transformers.GPT2Model, "forward", lambda self, pixels: pixels)
    status, printed = call("model", "--text", TEXT)
    assert (status, "GPT2LMHeadModel fails on 36 tokens of text alone" in printed) == (2, True)


def test_a_limit_of_minus_one_is_no_limit(call):
    model = TextModel.load("model", torch.device("cpu"), None)
    model.module.config.max_position_embeddings = -1
    assert [run.numel() for run in model.sequences(TEXT, 30)] == [30, 6]


def test_text_is_read_from_a_long_path_and_may_itself_be_long(tmp_path):
    path = tmp_path / ("folder" * 25) / ("name" * 40)
    path.parent.mkdir()
    path.write_text(TEXT)
    assert (text_from(str(path)), text_from(TEXT * 100)) == (TEXT, TEXT * 100)


def test_a_name_that_is_no_unicode_reaches_the_page_and_an_obstacle_is_named(call, tmp_path):
    name = os.fsdecode(b"caf\xe9.yaml")
    (tmp_path / name).write_text(policy_text(DisableFP8Layer={}))
    arguments = "model", "--policy", name, "--text", TEXT, "--compare", "mxfp8"
    assert call(*arguments)[0] == 0
    assert stored(tmp_path)["facts"]["policy"] == r"caf\udce9.yaml"
    (tmp_path / "out/statistics.csv").mkdir(parents=True)
    status, printed = call(*arguments, "--out", "out")
    assert (status, "statistics.csv is in the way" in printed) == (2, True)


def test_a_histogram_marks_what_the_format_loses_and_nan_ranks_first():
    survey = Survey(Policy(), ["fp8_current_scaling", "fp4_ue8m0.trtllm_cpu"])
    survey("wide", "weight", torch.tensor([[1.0, 2.0**-10, 2.0**-30, 0]]), 0)
    survey("zeros", "weight", torch.zeros(1, 4), 0)
    survey("broken", "weight", torch.tensor([[1.0, math.nan]]), 0)
    broken, wide, zeros = (layer.worst() for layer in survey.layers())
    assert (broken.outcomes[1], zeros.exponents, wide.zeros) == (None, {}, 1)
    assert wide.span.least == math.log2(2**-10 / 448)
    bars = histogram(wide)
    assert bars.lost == "M18.00 0v-20.0H19.00V0z"
    assert re.findall(r"M([\d.]+)", bars.kept) == ["38.00", "47.00"]
