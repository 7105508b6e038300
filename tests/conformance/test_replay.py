"""A saved input is called again, whatever its contract names the arrays that it keeps."""

import numpy as np
import pytest

from bitparity.conformance import saved
from bitparity.conformance.cli import replaying
from bitparity.conformance.engine import Outcome, blank_result
from bitparity.conformance.inputs.plan import Case
from bitparity.conformance.kernel import make_kernel
from bitparity.reference import InputError

ZEROS = """import numpy as np
def gptq(qweight, qzeros, scales, g_idx):
    return np.zeros((len(g_idx), scales.shape[1]), np.float16)
def silu(x):
    return np.zeros((len(x), x.shape[1] // 2), np.uint8), np.ones((len(x), 1), np.float32)
"""


@pytest.fixture
def replay(tmp_path, monkeypatch):
    """The exit status of a replay in this process."""
    monkeypatch.setattr(replaying.faulthandler, "dump_traceback_later", lambda *a, **k: None)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "all_zeros.py").write_text(ZEROS)

    def run(contract, function, without=None):
        origin = f"{tmp_path / 'all_zeros.py'}:{function}"
        kernel = make_kernel(print, contract, origin=origin, framework="numpy")
        inputs = kernel.contract.ordinary((32, 32), np.dtype(np.float32))
        inputs.pop(without, None)
        header = saved.header_for(kernel, "values", Case("ordinary", inputs), "plain")
        (tmp_path / "failure.npz").write_bytes(saved.dump(header, inputs))
        monkeypatch.setattr("bitparity.conformance.engine._mismatch", _undiagnosed)
        with pytest.raises(SystemExit) as stopped:
            replaying._replay(tmp_path / "failure.npz", None, None, 60)
        return stopped.value.code

    return run


def _undiagnosed(examination, check):
    return Outcome(blank_result(examination.kernel, check, "fail"))


@pytest.mark.parametrize(
    ("contract", "function"), [("checkpoint/gptq", "gptq"), ("fused/silu_mul_quantize", "silu")]
)
def test_inputs_that_are_kept_under_other_names_than_the_arguments(
    replay, capsys, contract, function
):
    assert replay(contract, function) == replaying._STILL_FAILS
    assert " differ" in capsys.readouterr().out


def test_a_file_that_lacks_an_input_is_a_wrong_call(replay, capsys):
    assert replay("checkpoint/gptq", "gptq", without="scales") == 2
    assert "checkpoint/gptq takes codes, zero_points, scales, g_idx" in capsys.readouterr().err


def test_the_timeout_has_the_limit_of_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "load", lambda path: None)
    with pytest.raises(InputError, match="up to a week"):
        replaying.replay_in_a_process(tmp_path, None, None, 8 * 24 * 3600)
