"""`bitparity inspect`: a model run forward and backward under a policy, and a page about it."""

import csv
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

from bitparity.conformance.adapters.selection import selected_kernels
from bitparity.conformance.cli.arguments import InspectOptions
from bitparity.conformance.core.options import VALUE_DTYPES, dtype_name
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.environment import environment_of
from bitparity.conformance.engine.origins import remember
from bitparity.conformance.engine.saved import attach
from bitparity.conformance.policy import LiveCheck, Policy, TensorSaver
from bitparity.conformance.policy.document import PolicyWarning
from bitparity.conformance.policy.quantizing import CURRENT, DELAYED, recipe_name
from bitparity.conformance.policy.survey import Survey
from bitparity.conformance.policy.text_models import SAMPLE_TEXT, TextModel, text_from
from bitparity.conformance.policy.watchers import Watcher
from bitparity.device.runtime.targets import get_target
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reports.model.inspection import Inspection, Logged
from bitparity.reports.model.local_paths import portable, portable_text
from bitparity.reports.model.record import Record
from bitparity.reports.views.files import (
    INSPECTION_PAGE,
    RECORD,
    VIEWS,
    read_record,
    reporting_into,
    write_report,
)
from bitparity.reports.views.inspection_page import (
    INSPECTION,
    LIVE_CHECK_FOLDER,
    render_inspection_text,
    withdraw_inspection_page,
    write_inspection,
)
from bitparity.reports.views.terminal import summarize
from bitparity.reports.views.text import printable
from bitparity.reports.views.writing import holding, write_files, writing

_COMPARED = (CURRENT, "fp8_block_scaling", "mxfp8", "nvfp4.te")
_MOST_STEPS_UNASKED = 4
_STATISTICS = "statistics.csv"


def inspect_model(model: str, options: InspectOptions) -> int:
    out = options.out
    views = VIEWS if (out / RECORD).is_file() else ()
    with ExitStack() as held:
        held.enter_context(holding(out, INSPECTION, INSPECTION_PAGE, _STATISTICS, *views))
        if options.specs:
            withdraw_inspection_page(out)
            held.enter_context(reporting_into(out / LIVE_CHECK_FOLDER))
        if options.save_tensors:
            held.enter_context(holding(options.save_tensors))
        return _inspect(model, options)


def _inspect(model_name: str, options: InspectOptions) -> int:
    # Everything that can be wrong is read before the model, which takes long.
    policy = Policy.load(options.policy)
    recipe = options.recipe and recipe_name(options.recipe)
    compared = [*filter(None, [recipe]), *map(recipe_name, options.compare or _COMPARED)]
    recipes = list(dict.fromkeys(compared))
    text = SAMPLE_TEXT if options.text is None else text_from(options.text)
    device = get_target("host" if options.device == "cpu" else options.device or "auto").device
    dtype = options.dtype and one_of("dtype", dtype_name(options.dtype), VALUE_DTYPES)
    if (options.contract or options.keywords) and not options.specs:
        raise InputError("--contract and --set describe a kernel; name one with --kernel.")
    live = LiveCheck(selected_kernels(options)) if options.specs else None
    if (options.out / RECORD).is_file():
        read_record(options.out)
    saver = TensorSaver(options.save_tensors) if options.save_tensors else None

    model = TextModel.load(model_name, device, getattr(torch, dtype) if dtype else None)
    sequences = model.sequences(text, options.length)
    losses = {"unquantised": model.plain_loss(sequences[0])}
    steps = options.steps or min(len(sequences), _MOST_STEPS_UNASKED)
    if DELAYED in recipes:
        _calibrate(policy, model, sequences[0])
    survey, policy.iteration = Survey(policy, recipes), options.first_step
    watchers: list[Watcher] = [each for each in (survey, saver, live) if each is not None]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PolicyWarning)
        with policy.applied(model.module, recipe=recipe, watchers=watchers):
            first_loss, logged = _run(model, policy, sequences, steps, options.out)
    notes = [str(each.message) for each in caught if each.category is PolicyWarning]
    if policy.logs and not logged:
        notes.append(
            f"The policy logged nothing in steps {options.first_step} to {policy.iteration - 1}; "
            "reach its windows with --first-step or --steps."
        )
    if options.policy:
        losses["under the policy"] = first_loss
    losses |= {name: _loss_under(name, model, sequences[0]) for name in recipes}

    tokens = sum(sequences[step % len(sequences)].numel() for step in range(steps))
    facts = {
        "policy": portable(options.policy or "none"),
        "recipe": recipe or "none",
        "text": f"{counted(tokens, 'token')}"
        + (" of a built-in sample" if options.text is None else ""),
        "steps": f"{steps}, from {options.first_step}",
        "loss": model.objective,
        "dtype": dtype_name(next(model.module.parameters()).dtype),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "torch": torch.__version__,
    }
    record = _write_live_check(live, options.out / LIVE_CHECK_FOLDER) if live else None
    inspection = Inspection(
        model=portable(model_name),
        facts=facts,
        notes=list(map(portable_text, dict.fromkeys(notes))),
        recipes=recipes,
        losses=losses,
        layers=survey.layers(),
        logged=logged,
        live_check=record,
    )
    write_inspection(inspection, options.out)
    lines = [render_inspection_text(inspection)]
    if saver:
        lines.append(
            f"Saved {counted(saver.saved, 'tensor')} for `bitparity run --tensors {saver.folder}`."
        )
    if record:
        lines.append(summarize(record.results, options.out / LIVE_CHECK_FOLDER))
    print(printable("\n".join([*lines, f"Report: {options.out / INSPECTION_PAGE}"])))
    return 1 if record and not record.passed else 0


def _run(
    model: TextModel, policy: Policy, sequences: Sequence[torch.Tensor], steps: int, out: Path
) -> tuple[float, list[Logged]]:
    """The first loss and the latest of the log. The whole log goes to a file, step by step."""
    first_loss, latest = 0.0, dict[tuple[str, str], Logged]()
    path = out / _STATISTICS
    write_files({path: b"layer,tensor,statistic,step,value\r\n"})
    with writing(path), path.open("a", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        for step in track(range(steps), "inspecting", console=Console(stderr=True), transient=True):
            loss = model.loss(sequences[step % len(sequences)])
            loss.backward()  # type: ignore[no-untyped-call]
            model.module.zero_grad()
            first_loss = first_loss if step else loss.item()
            for key, value in policy.log_stats().items():
                table.writerow((*key, value))
                layer, tensor, name, at = key
                row = latest.setdefault(
                    (layer, tensor), Logged(layer=layer, tensor=tensor, step=at)
                )
                row.step, row.values[name] = at, value
            policy.step()
    order = {layer: place for place, layer in enumerate(dict.fromkeys(key[0] for key in latest))}
    return first_loss, sorted(latest.values(), key=lambda row: order[row.layer])


def _calibrate(policy: Policy, model: TextModel, ids: torch.Tensor) -> None:
    """Gives delayed scaling a history. Its first scales of 1 would swamp so short a run."""

    def observe(layer: str, tensor_name: str, matrix: torch.Tensor, iteration: int) -> None:
        policy.quantizer(DELAYED, layer, tensor_name)(matrix)

    with Policy().applied(model.module, watchers=[observe]):
        model.loss(ids).backward()  # type: ignore[no-untyped-call]
    model.module.zero_grad()
    policy.step()


def _loss_under(recipe: str, model: TextModel, ids: torch.Tensor) -> float:
    policy = Policy()
    if recipe == DELAYED:
        _calibrate(policy, model, ids)
    with torch.no_grad(), policy.applied(model.module, recipe=recipe):
        try:
            return model.loss(ids).item()
        except InputError:
            return float("nan")  # the recipe refuses these values


def _write_live_check(live: LiveCheck, folder: Path) -> Record:
    attachments = attach((outcome.result, outcome.saved_input) for outcome in live.outcomes)
    environment = environment_of(live.kernels[0], Settings())
    record = Record(environment=environment, results=live.verdict.results)
    write_report(record, folder, attachments)
    remember((kernel.origin for kernel in live.kernels), folder)
    return record
