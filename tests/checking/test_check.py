import os
import re
import subprocess

import msgspec
import pytest
from support import ROOT, machine, made_up_run, python


def test_the_shipped_records_pass():
    done = python("-m", "pagelocked", "check", cwd=ROOT)
    assert done.returncode == 0, done.stdout


def test_a_false_claim_in_a_given_record_fails_with_its_numbers(demo):
    mine = demo.write_record(demo.root / "mine.json", [made_up_run(fast=4)] * 3)
    done = demo.pagelocked("check", mine)
    assert done.returncode == 1
    assert "is false in mine.json (fast at 1 MiB: 4.0 GB/s; slow at 1 MiB: 5.0 GB/s)" in done.stdout
    assert demo.pagelocked("check").returncode == 0


def test_a_failed_example_fails_and_its_reason_stays_text(demo):
    demo.write_record(demo.shipped, [], outcome="failed", reason="[/bold]\x1b[2J")
    done = demo.pagelocked("check")
    assert done.returncode == 1
    assert "[/bold] [2J" in done.stdout


def test_only_a_release_fails_on_a_stale_result(demo):
    old = demo.write_record(demo.root / "old.json", [made_up_run(fast=1)] * 3, fingerprint="0")
    assert demo.pagelocked("check", old).returncode == 0
    done = demo.pagelocked("check", "--release", old)
    assert done.returncode == 1
    assert "questions/demo.md: stale in old.json" in done.stdout


def test_not_applicable_is_no_failure(demo):
    mine = demo.write_record(demo.root / "mine.json", [], outcome="not applicable", reason="No.")
    assert demo.pagelocked("check", mine).returncode == 0


def test_a_readers_record_without_tests_gets_one_line_about_them(demo):
    demo.add_snippet()
    done = demo.pagelocked("check", demo.write_record(demo.root / "mine.json"))
    assert done.returncode == 0
    assert done.stdout.count("no GPU test or code block was run") == 1
    assert "speed" not in done.stdout


def test_two_records_with_one_base_name_are_told_apart(demo):
    for folder, fast in [("a", 20), ("b", 4)]:
        (demo.root / folder).mkdir()
        demo.write_record(demo.root / folder / "r.json", [made_up_run(fast=fast)] * 3)
    printed = demo.pagelocked("check", "a/r.json", "b/r.json").stdout
    assert "is false in b/r.json" in printed
    assert "Claims in a/r.json: holds: 1\nClaims in b/r.json: differs: 1" in printed


@pytest.mark.parametrize("record", ["results/h200.json", "my 'own' record.json", None])
def test_the_commands_that_it_advises_run_as_typed_and_settle_its_complaints(demo, lab, record):
    """A shell runs them, with a stand-in for the GPU put in by `sitecustomize`."""
    demo.add_snippet()
    demo.script.write_text(f"def measure():\n    return {msgspec.to_builtins(made_up_run())}")
    demo.shipped.unlink()
    if record:
        demo.write_record(demo.root / record, on=machine(gpu="Made-up GPU 0"), fingerprint="0")
    check = ["check", "--release", *([record] if record and " " in record else [])]
    commands = set(re.findall(r"run `([^`]+)`", demo.pagelocked(*check).stdout))
    assert len(commands) >= 2
    (demo.root / "sitecustomize.py").write_text("import measure_without_gpu as m; m.stand_in()")
    env = os.environ | lab.env | {"PYTHONPATH": f"{demo.root}:{ROOT / 'tests'}"}
    for command in commands:
        done = subprocess.run(command, shell=True, cwd=demo.root, env=env, capture_output=True)
        assert done.returncode == 0, (command, done)
    left = re.findall("(?m)^(?:error|outdated): .*", demo.pagelocked(*check).stdout)
    assert [line for line in left if "the profile" not in line] == []  # which is a stand-in's
