"""Prints docs/side-by-side.md, from the records in examples/libraries."""

import gzip
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from bitparity.reports.model.record import Record, Result, decided_share
from bitparity.reports.views.markdown import table
from bitparity.reports.views.summary import share_text

RECORDS = Path(__file__).parents[1] / "examples" / "libraries"
# By the first part of a record's name: the title, and the distributions whose versions it shows.
LIBRARIES = {
    "vllm": ("vLLM", ["vllm"]),
    "sglang": ("SGLang", ["sglang", "sglang-kernel"]),
    "transformer-engine": ("TransformerEngine", ["transformer-engine"]),
    "flashinfer": ("FlashInfer", ["flashinfer-python"]),
    "deepgemm": ("DeepGEMM", ["deep_gemm"]),
}
OUTCOMES = ("pass", "known defect", "fail", "incomplete")
# What a reader of a library's present record must know, by its title.
NOTES = {
    "vLLM": """\
The record has the kernels of `quantizers.py` and `gemms.py` in `adapters/libraries/for_vllm`, and
not those of its other modules. Six outcomes await another run:

| Function | Why |
| --- | --- |
| `scaled_int8_quant` with a zero point | bitparity misread negative zero points, which is mended |
| `rms_norm` | One check was charged with the crash of `per_token_quant_int8`, which is mended too |
| `per_token_quant_int8` | That crash, in `large`, left no result |
| `rms_norm_per_block_quant`, twice | The record is older than its known-failure entry |
| `silu_mul_per_token_group_quant_fp8_colmajor` | The record is older than its `up_offset=0.0` |""",
}
INTRODUCTION = """\
# The libraries side by side

Real kernels under the `standard` profile. A *kernel* here is one function under one contract and
one set of options. It has a *known defect* if a check fails for a cause among
[the findings](findings.md). Skipped checks and refused shapes are in the records, which are the
source of this page:

<!-- not run: needs a GPU and vLLM -->
```sh
bitparity run --library vllm --profile standard --out vllm
gzip -c vllm/results.json > examples/libraries/vllm.json.gz
python docs/write_side_by_side.py > docs/side-by-side.md
```

For a record's failures in bits, unpack it as `results.json` and give that to `bitparity report`.

[Fourteen more kernels](libraries.md#transformerengine-flashinfer-and-deepgemm) of
TransformerEngine, FlashInfer and DeepGEMM have no whole run, and are left out. Nine of them fail
past 2^31 elements."""

Kernels = list[list[Result]]


def records_of(library: str) -> list[Record]:
    paths = sorted(RECORDS.glob(f"{library}.*gz"))
    return [Record.model_validate_json(gzip.decompress(path.read_bytes())) for path in paths]


def kernels_in(records: Iterable[Record]) -> Kernels:
    by_id = defaultdict(list)
    for result in (result for record in records for result in record.results):
        by_id[result.kernel_id].append(result)
    return [by_id[each] for each in sorted(by_id)]


def outcome(results: list[Result]) -> str:
    if any(result.failed for result in results):
        return "fail"
    if all(result.check != "large" for result in results):
        return "incomplete"
    return "known defect" if any(result.status == "xfail" for result in results) else "pass"


def overview(library: str, records: list[Record]) -> list[str]:
    title, distributions = LIBRARIES[library]
    versions = {
        f"{name} {record.environment.versions[name]}"
        for record in records
        for name in distributions
        if name in record.environment.versions
    }
    gpus = {record.environment.machine["gpu"] for record in records}
    counts = Counter(map(outcome, kernels_in(records)))
    numbers = [counts.total(), *(counts[each] for each in OUTCOMES)]
    return [title, ", ".join(sorted(versions)), ", ".join(sorted(gpus)), *map(str, numbers)]


def operation_of(results: list[Result]) -> str:
    return results[0].contract.partition(".")[0]


def passing(kernels: Kernels, operation: str) -> str:
    outcomes = [outcome(each) for each in kernels if operation_of(each) == operation]
    return f"{outcomes.count('pass')} of {len(outcomes)}" if outcomes else ""


def kernel_row(results: list[Result]) -> list[str]:
    failing = [result.check for result in results if result.failed or result.status == "xfail"]
    return [
        f"`{results[0].kernel.partition('.')[2] or results[0].kernel}`",
        f"`{results[0].contract_id}`",
        outcome(results),
        ", ".join(sorted(failing)),
        share_text(decided_share(results)),
    ]


def page() -> str:
    records = {library: found for library in LIBRARIES if (found := records_of(library))}
    kernels = {LIBRARIES[library][0]: kernels_in(found) for library, found in records.items()}
    operations = sorted({operation_of(each) for own in kernels.values() for each in own})
    parts = [
        INTRODUCTION,
        table(
            ["Library", "Versions", "GPU", "Kernels", *(each.capitalize() for each in OUTCOMES)],
            [overview(*each) for each in records.items()],
        ),
        "## Kernels that pass every check, by operation",
        table(
            ["Operation", *kernels],
            [[f"`{op}`", *(passing(own, op) for own in kernels.values())] for op in operations],
        ),
    ]
    headings = ["Function", "Contract", "Outcome", "Failing checks", "One allowed code"]
    for title, own in kernels.items():
        parts += [f"## {title}", NOTES.get(title, ""), table(headings, map(kernel_row, own))]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(page())
