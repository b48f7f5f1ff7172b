"""The demo book, measured on a made-up machine."""

import textwrap

import msgspec
import pytest
from measure_without_gpu import stand_in
from support import ROOT, eventually, machine, python, run_here

from pagelocked.records import storage

COMMAND = [str(ROOT / "tests/measure_without_gpu.py"), "measure"]
UNTIMED = "# /// script\n# tool.pagelocked.timed = false\n# ///\n"


def on_machine(**changes):
    return {"FAKE_MACHINE": msgspec.json.encode(machine(**changes)).decode()}


class Lab:
    def __init__(self, demo):
        self.root, self.out = demo.root, demo.root / "out.json"
        profile = self.root / "fake_profile.py"
        profile.write_text(demo.script.read_text())
        self.env = {"FAKE_PROFILE": str(profile), **on_machine()}

    def script(self, name, body, metadata=""):
        imports = "import os, subprocess, sys, time\nfrom pathlib import Path\n"
        source = f"{metadata}{imports}def measure():\n{textwrap.indent(body, '    ')}\n"
        (self.root / f"examples/{name}.py").write_text(source)

    def measure(self, *arguments, env=None):
        """The runner is in this process. The scripts get their own, as always."""
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (self.env | (env or {})).items():
                patch.setenv(name, value)
            stand_in(patch.setattr)
            return run_here("measure", *arguments, cwd=self.root)

    def measure_in_a_process(self, *arguments, **options):
        return python(*COMMAND, *arguments, cwd=self.root, env=self.env, **options)

    def results(self):
        return storage.load(self.out).examples

    def pids(self):
        file = self.root / "examples/pids"
        assert eventually(lambda: file.exists() and file.read_text())
        return list(map(int, file.read_text().split()))
