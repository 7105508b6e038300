"""Files as people write and save them, and what is said about the wrong ones."""

import pytest
import torch
from policies import GEMMS, TENSORS, gaussian, policy_of

from bitparity.conformance.policy import Policy
from bitparity.reference import InputError

CLEAN = """\
mlp:
  enabled: true
  layers:
    layer_numbers: [3]
    layer_types: [fc1]
  transformer_engine:
    FakeQuant:
      enabled: true
      gemms: [fprop]
      tensors: [activation]
      quant_format: FP8E4M3
    LogTensorStats:
      enabled: true
      tensors: [weight]
      stats: [max]
      start_end_list: [[2, 9]]
      freq: 2
"""


@pytest.fixture
def load(tmp_path):
    def load(contents):
        path = tmp_path / "p.yaml"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return Policy.load(path)

    return load


def behaviour(policy):
    layers, x = ("h.3.fc1", "h.3.fc2", "h.4.fc1"), gaussian(4, 32)
    for step in range(12):
        policy.inspect_tensor("h.3.fc1", "weight", x * (step + 1), step)
    return (
        [policy.modify_tensor_enabled(n, g, t, 0) for n in layers for g in GEMMS for t in TENSORS],
        [policy.inspect_tensor_enabled("h.3.fc1", "weight", step) for step in range(12)],
        policy.modify_tensor("h.3.fc1", "fprop", "activation", x).tolist(),
        policy.log_stats(),
    )


SAME = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": f"# caf\xe9\n{CLEAN}".encode("cp1252"),
    "trailing tabs": CLEAN.replace("\n", "\t\n"),
    "no-break spaces": CLEAN.replace("  ", "\xa0\xa0"),
    "markers": f"---\n{CLEAN}---\n",
    "bare values": CLEAN.replace("[[2, 9]]", "<2, 9>").translate(
        {91: "", 93: "", 60: "[", 62: "]"}
    ),
    "letter case": CLEAN.replace("FP8E4M3", "fp8e4m3").replace("fprop", "FPROP"),
    "quotes": CLEAN.replace("true", "'True'").replace("[3]", "['3']").replace(": 2", ': "2"'),
    "a range": CLEAN.replace("[3]", "0-3"),
    "ignored steps": CLEAN + "      start_step: 7\n      end_step: -1\n",
    "a disabled section": CLEAN + "old:\n  enabled: false\n  anything: at all\n",
}


@pytest.mark.parametrize("name", SAME)
def test_a_variant_behaves_as_the_clean_file(load, name):
    assert behaviour(load(SAME[name])) == behaviour(load(CLEAN))


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
WRONG = [
    (CLEAN.replace("layer_types", "layer_type"), ":5: layers takes no key .* mean 'layer_types'"),
    (CLEAN.replace("FakeQuant", "fakequant"), ":7: .* Did you mean 'FakeQuant'"),
    (CLEAN.replace("freq", "feq"), ":17: LogTensorStats takes no key 'feq'. Did you mean 'freq'"),
    (CLEAN.replace("enabled", "enable", 1), ":2: .* Did you mean 'enabled'"),
    (CLEAN.replace("      enabled: true\n", "", 1), ":7: FakeQuant has no `enabled`; add it"),
    (CLEAN.replace("true", "maybe", 1), ":2: enabled is 'maybe'; give true or false"),
    (CLEAN.replace("true", "false", 1), ":1: no section is enabled"),
    ("", ":1: no section is enabled"),
    (
        CLEAN.replace("E4M3", "E4M4"),
        ":11: quant_format cannot be 'FP8E4M4'. Did you mean 'FP8E4M3'",
    ),
    (CLEAN.replace("      quant_format: FP8E4M3\n", ""), ":7: .* no `quant_format` for activation"),
    (CLEAN.replace("      gemms: [fprop]\n", ""), ":7: FakeQuant names no gemms; add `gemms: "),
    (CLEAN.replace("[fprop]", "fprop, dgrad"), ":9: .* Put brackets around a list"),
    (CLEAN.replace("[activation]", "[activations]"), ":10: .* Did you mean 'activation'"),
    (CLEAN.replace("[max]", "[mse]"), ":15: mse belongs to LogFp8TensorStats"),
    (CLEAN.replace("freq: 2", "freq: 0"), ":17: freq is '0'; give a whole number, 1 or more"),
    (CLEAN.replace("[2, 9]", "[9, 2]"), ":16: start_end_list is '2'; give a whole number, 9 or"),
    (CLEAN.replace("[3]", "[5-3]"), ":4: layer_numbers cannot hold '5-3'"),
    (CLEAN.replace("layer_types: [fc1]", "layer_name_regex_pattern: fc("), ":5: .* no regular"),
    (CLEAN + "      freq: 3\n", r":18: 'freq' is already given at .*p.yaml:17"),
    (CLEAN + "  DisableFP8Layer: {enabled: true}\n", ":18: .* belongs under `transformer_engine"),
    (
        CLEAN + "    PerTensorScaling: {enabled: true, gemms: fprop, tensors: activation}\n",
        r":18: PerTensorScaling and FakeQuant \(.*:7\) both modify the activation of fprop",
    ),
    ("enabled: true\nlayers: {layer_types: all}\n", ":1: `enabled` belongs to a section"),
    (CLEAN.replace("  enabled", "\tenabled", 1), ":2: .* use spaces in place of tabs"),
    (f"{CLEAN}---\n{CLEAN}", ":19: a second YAML document"),
    (f"```yaml\n{CLEAN}```", ":1: .* remove the ``` lines"),
    ("a: \0", ":1: there is a control character"),
    ("a: !!python/object/apply:builtins.print [x]", ":1: .* remove the tag"),
    ("a: &a [*a]", r":1: \*a names nothing"),
    (LAUGHS, r":\d+: .* the limit of 50,000 values"),
    ("[" * 100_000, ":1: this is nested past the limit of 20 levels"),
    ("#" * 300_000, " is larger than the limit of 256 KiB"),
]


@pytest.mark.parametrize(("text", "message"), WRONG, ids=[message for _, message in WRONG])
def test_a_wrong_file_is_named_with_its_place_and_fix(load, text, message):
    with pytest.raises(InputError, match=rf"p\.yaml{message}"):
        load(text)


def test_a_path_that_leads_nowhere_is_no_empty_policy(tmp_path):
    with pytest.raises(InputError, match=r"gone\.yaml cannot be read"):
        Policy.load(tmp_path / "gone.yaml")


def test_two_sections_cannot_claim_one_layer(load):
    policy = load(CLEAN + "rest:\n  enabled: true\n  layers: {layer_types: fc}\n")
    assert policy.fp8_gemm_enabled("h.4.fc1", "fprop") == (True, None)
    with pytest.raises(InputError, match=r"p.yaml:18: .*'rest' and 'mlp' \(.*:1\) both claim h.3"):
        policy.fp8_gemm_enabled("h.3.fc1", "fprop")


def test_a_selector_that_matches_no_layer_is_reported(load):
    model = torch.nn.ModuleDict({"3": torch.nn.ModuleDict({"fc1": torch.nn.Linear(2, 2)})})
    message = r"p.yaml:5: 'fc9' in layer_types matches no linear layer; .* The model has 3.fc1"
    with pytest.raises(InputError, match=message), load(CLEAN.replace("fc1", "fc9")).applied(model):
        pass
    partly = load(CLEAN.replace("fc1", "fc1, fc9"))
    with pytest.warns(UserWarning, match=message) as caught, partly.applied(model):
        pass
    assert caught[0].filename == __file__


NAMES = ["h.1.fc1", "h.2.fc12", "h.12.w2", "block3.qkv", "lm_head"]


@pytest.mark.parametrize(
    ("layers", "claimed"),
    [
        ({"exact_layer_names": ["lm_head"], "layer_types": ["fc"]}, ["lm_head"]),
        ({"layer_name_regex_pattern": r"fc\d$", "layer_numbers": [2]}, ["h.1.fc1"]),
        ({"layer_numbers": [2, "3-11"]}, ["h.2.fc12", "block3.qkv"]),
        ({"layer_numbers": ["0-999999999"], "layer_types": ["w", "head"]}, ["h.12.w2"]),
        ({"layer_numbers": "all"}, NAMES),
    ],
)
def test_selectors(layers, claimed):
    policy = policy_of(layers, DisableQuantizationLayer={})
    assert [name for name in NAMES if not policy.fp8_gemm_enabled(name, "dgrad")[0]] == claimed


@pytest.mark.parametrize(
    ("window", "active"),
    [
        ({"start_step": 3, "end_step": 8, "freq": 4}, [4, 8]),
        ({"start_end_list": [[9, 10], [1, 2]], "start_step": 5}, [1, 2, 9, 10]),
        ({"end_step": 0}, [0]),
    ],
)
def test_windows_are_inclusive_and_freq_counts_from_zero(window, active):
    policy = policy_of(LogTensorStats={"tensors": "output", "stats": "min", **window})
    for step in range(14):
        later = next((each for each in active if each > step), None)
        assert policy.inspect_tensor_enabled("a", "output", step) == (step in active, later)


def test_the_inner_options_of_a_struct_decide():
    tensors = [{"tensor": "weight", "quant_format": "FP8E5M2"}, {"tensor": "activation"}]
    gemms = [{"gemm": "fprop", "tensors_struct": tensors}]
    policy = policy_of(FakeQuant={"gemms_struct": gemms, "quant_format": "FP8E4M3"})
    routes = {(g, t): policy.route("a", g, t, None) for g in GEMMS for t in TENSORS}
    assert {key: route.name for key, route in routes.items() if route} == {
        ("fprop", "weight"): "FP8E5M2",
        ("fprop", "activation"): "FP8E4M3",
    }


WEIGHT = {"gemm": "fprop", "tensors": "weight"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"gemms": "fprop", "tensors_struct": [{"tensor": "weight"}, {"tensor": "Weight"}]},
            r"yaml:12: tensors_struct already has weight at .*yaml:11",
        ),
        ({"gemms_struct": [WEIGHT, WEIGHT | {"tensors": "output"}]}, "already has fprop at"),
        ({"gemms": "dgrad", "gemms_struct": [WEIGHT]}, "`gemms` would be dropped"),
        ({"tensors": "activation", "gemms_struct": [WEIGHT]}, "`tensors` would be dropped"),
        (
            {"gemms_struct": [WEIGHT | {"tensors_struct": [{"tensor": "output"}]}]},
            "`tensors` would be dropped, since `tensors_struct`",
        ),
    ],
)
def test_an_entry_that_would_be_dropped_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        policy_of(PerTensorScaling=options)
