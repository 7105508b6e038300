"""`assert_matches`: judging one call that a test has already made."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bitparity.conformance.calling.batches import as_rows
from bitparity.conformance.calling.caller import Tensors, name_outputs
from bitparity.conformance.calling.frameworks import any_tensor, array_from, array_view, output_from
from bitparity.conformance.core.float_modes import default_float_mode
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.plan import Case
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.engine.declaring import make_claim
from bitparity.conformance.engine.run import blank_result, judge_recorded, judge_settled
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reports.model.record import Result
from bitparity.reports.views.text import describe


def assert_matches(
    contract: str | Callable[..., Any],
    inputs: Any,
    outputs: Any,
    *,
    device: object = None,
    **options: Any,
) -> None:
    """Raise AssertionError, naming the cause, unless `outputs` are right for `inputs`.

    Both are tuples in the contract's order, of any framework's arrays on any device. `outputs`
    may also be a dict of some of them by name. `device` is where the kernel ran, if the outputs
    have been moved since; a GEMM's sums depend on it. Any other keyword is one of the contract's
    options, which `bitparity explain` lists.

    `contract` may also be a torch function or module, your reference. Then `inputs` are its
    arguments, as a tuple or a dict, and `outputs` are what it returns and then the arguments that
    it changes. docs/functions.md lists its options.
    """
    __tracebackhide__ = True
    # As a decorator, it would put a frame of its own into pytest's report.
    with default_float_mode():
        if callable(contract):
            result = _judged_by_function(contract, inputs, outputs, device, options)
        else:
            result = _judged_by_name(contract, inputs, outputs, device, options)
    if result.status != "pass":
        raise AssertionError(describe(result))


def _judged_by_name(
    contract: str, inputs: Any, outputs: Any, device: object, options: dict[str, Any]
) -> Result:
    given = list(inputs) if isinstance(inputs, tuple | list) else [inputs]
    subset = {"outputs": list(outputs)} if isinstance(outputs, Mapping) else {}
    claim = make_claim(contract, "the kernel", device, **subset, **options)
    signature = claim.contract.signature
    try:
        ports = signature.inputs
        if len(given) != len(ports):
            raise WrongSignature(
                f"inputs holds {counted(len(given), 'argument')}, not {len(ports)}"
            )
        arguments = signature.by_name(map(_as_argument, given))
        tensors = name_outputs(outputs, claim.output_names)
        _require_earlier_values(signature.by_name(given), tensors)
        leading = np.shape(arguments[ports[0].name])[:-1]
        if signature.rows_are_tokens and len(leading) > 1:
            arguments, tensors = as_rows(arguments, leading), as_rows(tensors, leading)
        logical = signature.inputs_from(list(arguments.values()))
        returned = {name: output_from(tensor) for name, tensor in tensors.items()}
        if claim.contract.refuses(logical):
            raise AssertionError(
                f"{claim.contract.name} refuses these inputs, and the kernel answered."
            )
        devices = ", ".join(dict.fromkeys(str(tensor.device) for tensor in tensors.values()))
        where = claim.device if device else devices.partition(",")[0]
        claim = replace(claim, contract=claim.contract.specialize(where, claim.declared))
        result = judge_recorded(claim, Case("the given call", logical), returned)
    except WrongSignature as error:
        raise InputError(claim.wrong_signature(error)) from None
    result.target = devices
    return result


def _judged_by_function(
    function: Callable[..., Any], inputs: Any, outputs: Any, device: object, options: dict[str, Any]
) -> Result:
    # Torch's tracers take a second to import.
    from bitparity.conformance.tracing.making import traced_contract

    contract = traced_contract(function, inputs, options, {})
    signature = contract.signature
    names = list(outputs if isinstance(outputs, Mapping) else signature.output_names)
    claim = Claim(
        contract=contract,
        name="the kernel",
        outputs=tuple(one_of("output", each, signature.output_names) for each in names),
    )
    try:
        got = name_outputs(outputs, names)
        _require_earlier_values(signature.survey.example.at((), None)[1], got)
        devices = ", ".join(dict.fromkeys(str(tensor.device) for tensor in got.values()))
        contract = contract.specialize(str(device or devices.partition(",")[0]), {})
        settled, is_right = contract.judged_in_place(got) or (None, False)
        if is_right:
            return blank_result(claim, "values", "pass")
        case = Case("the given call", signature.example_inputs((), None))
        returned = {name: signature.as_stored(name, array_from(x)) for name, x in got.items()}
        contract = settled or contract.settled([(case, returned)], only_shown=False)
        if not settled and (why := contract.too_wide(case.inputs, returned)):
            raise AssertionError(why)
        result = judge_settled(replace(claim, contract=contract), case, returned)
    except WrongSignature as error:
        raise InputError(claim.wrong_signature(error)) from None
    result.target = devices
    return result


def _require_earlier_values(inputs: Mapping[str, Any], outputs: Tensors) -> None:
    """Judged against itself, a running value would be right whatever it had become."""
    for name in inputs.keys() & outputs.keys():
        before = any_tensor(inputs[name]) if hasattr(inputs[name], "shape") else torch.empty(0)
        if before.numel() and before.data_ptr() == outputs[name].data_ptr():
            raise InputError(
                f"{name} was updated in place, so its value before the call is lost; pass a "
                "copy made before the call as the input."
            )


def _as_argument(argument: object) -> Any:
    if isinstance(argument, Sequence | torch.Size) and all(
        isinstance(size, int) for size in argument
    ):
        return tuple(argument)
    is_number = isinstance(argument, int) and not isinstance(argument, bool)
    tensor = any_tensor(float(argument) if is_number else argument)  # type: ignore[arg-type]
    # It is only read, so a large one need not be copied.
    array = array_view(tensor.contiguous()) if tensor.is_cpu else array_from(tensor)
    array.flags.writeable = False
    return array
