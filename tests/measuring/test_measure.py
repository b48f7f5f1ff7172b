"""The runner, on scripts that need no GPU."""

import getpass
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from lab import COMMAND
from support import eventually, python, require

from pagelocked.measuring.running import twins
from pagelocked.records import storage
from pagelocked.records.schema import Timing

HANG = """
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
Path(__file__).with_name("pids").write_text(f"{os.getpid()} {child.pid}")
time.sleep(60)
"""


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_an_example_runs_in_three_fresh_processes(lab):
    lab.script("demo", 'print("noise")\nreturn {"facts": {"pid": os.getpid()}}')
    assert lab.measure_in_a_process("--out", lab.out, "--label", "Desk").returncode == 0
    record = storage.load(lab.out)
    assert len({run.facts["pid"] for run in record.examples["demo"].runs}) == 3
    assert (record.machine.label, record.profile.outcome) == ("Desk", "measured")


def test_without_out_every_run_makes_a_new_file(lab):
    assert lab.measure().returncode == lab.measure().returncode == 0
    assert len(list(lab.root.glob("pagelocked-20*.json"))) == 2


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("os.kill(os.getpid(), 11)", "crashed: Segmentation fault"),
        ("assert False, 'wrong bytes'", "AssertionError: wrong bytes"),
        ("os._exit(0)", "not valid"),
        ("return {}", "neither facts nor timings"),
        ("return {'facts': {'x': float('nan')}}", "not valid"),
        ("return {'facts': {'x': object()}}", "not plain data"),
    ],
)
def test_a_bad_example_costs_only_its_own_result(lab, body, reason):
    lab.script("bad", body)
    done = lab.measure("--out", lab.out, env={"PYTHONOPTIMIZE": "1"})
    assert done.returncode == 1
    assert reason in lab.results()["bad"].failure
    assert lab.results()["demo"].outcome == "measured"


def test_a_hang_is_stopped_with_its_children(lab):
    lab.script("bad", HANG)
    lab.measure("--out", lab.out, "--timeout", "3")
    assert "time limit of 3 s" in lab.results()["bad"].failure
    assert lab.results()["demo"].outcome == "measured"
    assert eventually(lambda: all(map(is_gone, lab.pids())))


def test_a_child_that_an_example_leaves_behind_is_stopped(lab):
    lab.script("demo", HANG.replace("\ntime.sleep(60)", "\nreturn {'facts': {'a': 1}}"))
    assert lab.measure("--out", lab.out, "--timeout", "30").returncode == 0
    assert eventually(lambda: all(map(is_gone, lab.pids())))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interruption_keeps_what_was_saved_and_leaves_no_child(lab, number):
    lab.script("zzz", HANG)
    with subprocess.Popen(
        [sys.executable, *COMMAND, "--out", lab.out],
        cwd=lab.root,
        env=os.environ | lab.env,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as runner:
        pids = lab.pids()
        runner.send_signal(number)
        assert b"Traceback" not in runner.communicate(timeout=30)[1]
    assert runner.returncode != 0
    assert list(lab.results()) == ["demo"]
    assert eventually(lambda: all(map(is_gone, pids)))


def test_a_full_disk_leaves_the_record_as_it_was(lab):
    lab.measure("--out", lab.out)
    before = lab.out.read_bytes()
    lab.script("large", "return {'facts': {str(n): n for n in range(999)}}")
    limit = (len(before) + 100,) * 2
    done = lab.measure_in_a_process(
        "large",
        "--out",
        lab.out,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
    )
    assert done.returncode == 1
    assert "out.json cannot be written" in done.stdout
    assert lab.out.read_bytes() == before
    assert not list(lab.root.glob(".*.tmp"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dmeo"], "Did you mean 'demo'?"),
        (["--stale"], "add --out FILE"),
        (["--device", "3"], "There is no device 3"),
        (["--out", "no/folder.json"], "cannot be written"),
        (["--label", "x" * 5001], "up to 5,000 characters"),
        (["--label", "caf\udce9"], "valid text"),
        (["--tests"], "only in a checkout"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_gets_one_line(lab, arguments, message):
    done = lab.measure_in_a_process(*arguments)
    assert done.returncode == 1
    (line,) = done.stdout.splitlines()
    assert message in line
    assert not [*lab.root.glob("*.json"), *lab.root.glob(".*.lock")]


@pytest.mark.parametrize(
    ("visible", "order"), [({}, "1,0,2"), ({"CUDA_VISIBLE_DEVICES": "7,5,6"}, "5,7,6")]
)
def test_the_record_describes_the_gpu_that_ran(lab, visible, order):
    lab.script("demo", 'return {"facts": {"order": os.environ["CUDA_VISIBLE_DEVICES"]}}')
    lab.measure("--device", "1", "--out", lab.out, env=visible)
    assert lab.results()["demo"].runs[0].facts["order"] == order
    assert storage.load(lab.out).machine.gpu == f"Made-up GPU {order[0]}"


def test_a_record_names_no_person_host_or_path(lab):
    private = [getpass.getuser(), socket.gethostname(), str(lab.root / "x")]
    lab.script("bad", f"raise OSError({private!r})")
    lab.script("demo", f"return {{'facts': {{'mapping': {private[2]!r}}}}}")
    lab.measure("--out", lab.out)
    assert lab.results()["bad"].reason == "OSError: ['<name>', '<name>', '<path>']"
    assert lab.results()["demo"].runs[0].facts == {"mapping": "<path>"}


def test_a_twin_is_compiled_and_given_the_scripts_size(lab):
    require(twins.find_nvcc(), "nvcc")
    lab.script("demo", 'return {"facts": {"array bytes": 4096}}')
    (lab.root / "examples/cuda/demo.cu").write_text(
        "#include <stdio.h>\nint main(int, char **argv) {"
        r'printf("a: b: true\nup: %s bytes in 1e-3 s, 1 GB/s\nload: within 8 bytes in 2e-9 s\n", '
        "argv[1]); }"
    )
    assert lab.measure("--out", lab.out).returncode == 0
    runs = lab.results()["demo"].twin.runs
    assert [run.facts for run in runs] == [{"a: b": True}] * 3
    assert runs[0].timings == [Timing("load", 8, 0, [2e-9]), Timing("up", 4096, 4096, [1e-3])]


def test_a_twin_is_linked_with_the_c_half_that_it_includes(demo, lab):
    require(twins.find_nvcc(), "nvcc")
    demo.add_c_half()
    demo.add_twin()
    done = lab.measure("demo", "--out", lab.out)
    assert done.returncode == 0, done.stdout
    assert lab.results()["demo"].twin.runs[0].facts == {"factor": 2}


def test_tests_and_code_blocks_are_recorded_with_their_outcomes(lab):
    (lab.root / "pytest.ini").write_text("[pytest]\naddopts = --codeblocks\nmarkers = gpu\n")
    (lab.root / "README.md").write_text("<!--pytest.mark.gpu-->\n```python\nx = 1\n```\n")
    (lab.root / "tests/gpu").mkdir(parents=True)
    (lab.root / "tests/gpu/test_a.py").write_text(
        "import os, pytest\npytestmark = pytest.mark.gpu\n"
        "def test_good(): assert os.environ['PAGELOCKED_REQUIRE_GPU'] == '1'\n"
        "def test_bad(): raise OSError('it broke')\n"
        "def test_crash(): os._exit(1)\n"
    )
    assert lab.measure("--tests", "--out", lab.out).returncode == 1
    tests = storage.load(lab.out).tests
    outcomes = [test.outcome for _, test in sorted(tests.items())]  # the block, bad, crash, good
    assert outcomes == ["passed", "failed", "failed", "passed"]
    assert tests["tests/gpu/test_a.py::test_bad"].reason == "it broke"
    assert (
        "test_crash: failed in out.json"
        in python("-m", "pagelocked", "check", lab.out, cwd=lab.root).stdout
    )
