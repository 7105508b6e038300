"""Workers over several GPUs and machines. The GPUs are simulated, and the machine is this one."""

import os
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import execnet
import pytest
import torch
from command import ROOT, bitparity, program
from xdist.workermanage import NodeManager

from bitparity.conformance.cli.launching import gpus_to_spread_over
from bitparity.conformance.cli.running import Scheduler
from bitparity.conformance.core.settings import RunOptions
from bitparity.conformance.engine import saved
from bitparity.conformance.plugin.workers import Seats
from bitparity.reports import read_record

# Stands for torch. As in CUDA and HIP, the variables count only until the first call.
TWO_GPUS = """
import functools, os, types

version = types.SimpleNamespace(hip={hip!r})
variables = ["HIP_VISIBLE_DEVICES"] * bool(version.hip) + ["CUDA_VISIBLE_DEVICES"]

@functools.cache
def visible():
    return next((os.environ[name] for name in variables if name in os.environ), "0,1")

cuda = types.SimpleNamespace(init=visible, device_count=lambda: len(visible().split(",")))
"""
SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("thread")
listener = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(listener.getsockname()[1], flush=True)
socketserver.startserver(listener)
"""
KERNELS = """
import ctypes, torch
from bitparity.conformance import implements

@implements("cast/e5m2", dtypes=["float32"])
def far_away(x):
    if x.numel() == 0:
        ctypes.string_at(0)
    return (x + 0).to(torch.float8_e5m2)
"""
KNOWN = """
version = 1
[[known]]
contract = "*"
kernel = "far_away"
check = "values"
pin = "anything"
reason = "sent over the wire"
"""


@pytest.mark.parametrize(
    ("hip", "variable", "listed"),
    [(None, "CUDA", "5,GPU-7f"), ("7.0", "HIP", "3,2")],
)
def test_workers_take_turns_over_the_visible_gpus(tmp_path, hip, variable, listed):
    (tmp_path / "torch.py").write_text(TWO_GPUS.format(hip=hip))
    (tmp_path / "test_where.py").write_text(
        "import pathlib, torch\n"
        "from bitparity.conformance.plugin.workers import worker_name\n"
        "def test_where(worker_id, pytestconfig):\n"
        "    seen = torch.visible(), torch.visible.__wrapped__(), worker_name(pytestconfig)\n"
        "    pathlib.Path(worker_id).write_text('; '.join(seen))\n"
    )
    (tmp_path / "conftest.py").write_text(
        "import os, torch\nif os.environ.get('PYTEST_XDIST_WORKER') == 'gw3': torch.cuda.init()\n"
    )
    inherited = {name: value for name, value in os.environ.items() if "VISIBLE_DEV" not in name}
    subprocess.run(
        [sys.executable, "-m", "pytest", "-n4", "--dist=each", "test_where.py"],
        cwd=tmp_path,
        env=inherited
        | {
            "PYTEST_ADDOPTS": "--parity-spread",
            "PYTHONPATH": str(tmp_path),
            f"{variable}_VISIBLE_DEVICES": listed,
        },
        check=True,
    )
    first, second = listed.split(",")
    # What the worker sees, what a process that it starts would see, and its name.
    assert [(tmp_path / f"gw{n}").read_text() for n in range(4)] == [
        *(f"{own}; {own}; GPU {own}" for own in (first, second, first)),
        f"{listed}; {listed}; not spread: CUDA had started before the plugin",
    ]


def test_each_machine_numbers_its_own_workers_and_a_replacement_keeps_its_seat():
    specs = [execnet.XSpec(text) for text in ("popen", "ssh=a", "ssh=a", "ssh=b", "popen")]
    nodes = [
        SimpleNamespace(gateway=SimpleNamespace(spec=spec), workerinput={})
        for spec in [*specs, specs[2]]
    ]
    seats = Seats()
    for node in nodes:
        seats.assign(node)
    assert [node.workerinput["parity_seat"] for node in nodes] == [0, 0, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("selection", "devices", "gpus"),
    [
        (RunOptions(), ["cuda:0"], 4),
        (RunOptions(target="cuda:0"), ["cuda:0"], 1),
        (RunOptions(specs=["k.py"]), ["cpu", "cuda:0"], 4),
        (RunOptions(specs=["k.py"]), ["cpu"], 1),
        (RunOptions(specs=["k.py"]), ["cuda:0", "cuda:2"], 1),
        (RunOptions(specs=["k.py"], device="cuda:0"), ["cuda:0"], 1),
    ],
)
def test_a_gpu_that_was_asked_for_by_number_is_kept(monkeypatch, selection, devices, gpus):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert gpus_to_spread_over(selection, [SimpleNamespace(device=d) for d in devices]) == gpus


@pytest.mark.slow
def test_results_failures_and_a_crash_come_back_over_the_wire(call, tmp_path):
    here, there = tmp_path, tmp_path / "there"
    (there / "tmp").mkdir(parents=True)
    (there / "kernels.py").write_text(KERNELS)
    (here / "known.toml").write_text(KNOWN)
    with subprocess.Popen(
        [sys.executable, "-c", SERVER],
        cwd=there,
        env=os.environ | {"TMPDIR": str(there / "tmp")},
        stdout=subprocess.PIPE,
    ) as server:
        try:
            proxy = f"id=far//socket=127.0.0.1:{int(server.stdout.readline())}"
            status, printed = call(
                *("check", "kernels.py", "-k", "values or tiny or shapes"),
                *("--known-failures", "known.toml", "--px", proxy, "--tx", "popen//via=far"),
            )
        finally:
            server.kill()
    assert status == 1, printed
    record = read_record(here / "bitparity-report")
    values, tiny, crash = record.results
    assert (record.complete, tiny.status, crash.status) == (True, "fail", "crash")
    assert "sent over the wire" in values.reason
    assert {result.worker for result in record.results} == {socket.gethostname()}
    for result in (tiny, crash):
        assert (
            saved.load(here / "bitparity-report" / result.failure.saved_as)[0].check == result.check
        )
    assert not list(there.rglob("*.npz"))


@pytest.mark.slow
def test_a_proxy_that_is_gone_at_the_end_costs_no_verdict(call, monkeypatch):
    def hang_up(manager, really=NodeManager.teardown_nodes):
        really(manager)
        raise OSError("cannot send (already closed?)")

    monkeypatch.setattr(NodeManager, "teardown_nodes", hang_up)
    workers = "--px", "id=near//popen", "--tx", "popen//via=near"
    status, printed = call("check", ROOT / "examples/torch_mxfp4.py", "-k", "tiny", *workers)
    assert (status, "Conforms" in printed) == (0, True), printed


def test_a_worker_that_cannot_start_ends_the_run_with_one_message(call):
    status, printed = call("run", "--tx", "popen//env:PYTEST_PLUGINS=not_installed")
    assert status == 2
    assert "the worker gw0 did not start" in printed
    assert "No module named 'not_installed'" in printed


def test_asking_a_worker_that_has_just_died_for_work_loses_no_check():
    config = mock.Mock(**{"getvalue.return_value": ["2*popen"]})
    scheduler = Scheduler(config)
    idle, dead = nodes = [mock.Mock(shutting_down=False) for _ in range(2)]
    dead.send_steal.side_effect = OSError("cannot send (already closed?)")
    for node in nodes:
        scheduler.add_node(node)
        scheduler.add_node_collection(node, list("abcdefgh"))
    scheduler.schedule()
    for index in range(3):
        scheduler.mark_test_complete(idle, index)
    assert dead.send_steal.called
    assert scheduler.remove_node(dead) == "e"
    idle.send_runtest_some.assert_called_with([5, 6, 7])


def test_the_github_actions_example_passes_actionlint():
    subprocess.run([program("actionlint"), ROOT / "examples/github-actions.yml"], check=True)


def test_what_the_fork_server_imports_asks_nothing_of_a_gpu():
    """The driver of a process that has asked cannot be used in a fork."""
    script = (
        "import importlib, torch\n"
        "for name in ('is_available', 'device_count', 'init', '_lazy_init'):\n"
        "    setattr(torch.cuda, name, None)\n"
        "from bitparity.conformance.cli import commands, forking, running\n"
        "for name in forking.WORKER_MODULES: importlib.import_module(name)\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


FORKED = """
import os, pathlib, sys, threadpoolctl, torch
imports = sys.imports_of_this_file = getattr(sys, "imports_of_this_file", 0) + 1

def f(x):
    pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    seen = imports, pools | {torch.get_num_threads()}, os.environ["OMP_NUM_THREADS"]
    pathlib.Path("seen").write_text(repr(seen))
    return x.to(torch.float8_e5m2)
"""


def test_a_forked_worker_has_none_of_the_users_state_and_its_share_of_the_cores(tmp_path):
    (tmp_path / "k.py").write_text(FORKED)
    unlimited = {name: value for name, value in os.environ.items() if "_NUM_THREADS" not in name}
    chosen = "--contract=cast/e5m2", "-k", "tiny", f"-n{len(os.sched_getaffinity(0))}"
    done = bitparity("check", "k.py:f", *chosen, cwd=tmp_path, env=unlimited)
    assert (done.returncode, (tmp_path / "seen").read_text()) == (0, "(1, {1}, '1')"), done.stderr


def test_nothing_asks_for_a_gpu_before_the_workers_are_forked():
    """Even `is_available` starts the driver, which a fork can then no longer use."""
    program = """
import importlib, sys, torch
for name in ("is_available", "device_count", "init", "_lazy_init", "current_device"):
    setattr(torch.cuda, name, lambda name=name: sys.exit(f"torch.cuda.{name} was called"))
from bitparity.conformance.cli import commands, forking, running, watching
for name in forking.WORKER_MODULES:
    importlib.import_module(name)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_each_worker_starts_with_a_slow_kernel_and_no_check_is_lost():
    kernels = ("cast/a", "cast/b", "cast/c", "gemm/a", "gemm/b", "pack/a")
    ids = [f"suite.py::{kernel}:ours:{check}" for kernel in kernels for check in ("one", "two")]
    scheduler = Scheduler(mock.Mock(**{"getvalue.return_value": ["2*popen"]}))
    nodes = [mock.Mock(shutting_down=False) for _ in range(2)]
    for node in nodes:
        scheduler.add_node(node)
        scheduler.add_node_collection(node, ids)
    scheduler.schedule()
    shares = [node.send_runtest_some.call_args.args[0] for node in nodes]
    assert shares == [[6, 7, 0, 1, 2, 3], [8, 9, 4, 5, 10, 11]]
