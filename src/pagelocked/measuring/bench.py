"""The chosen GPU, and running scripts and their twins on it in fresh processes."""

import datetime
import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

import pagelocked
from pagelocked.errors import CudaUnusableError, PagelockedError
from pagelocked.fingerprint import fingerprint_file
from pagelocked.measuring import process, twins
from pagelocked.measuring.trial import Trial
from pagelocked.project import Example
from pagelocked.record import Machine, Measurement, Result

PROCESSES = 3
PROBE_LIMIT = 120


@dataclass(frozen=True)
class Bench:
    machine: Machine
    versions: dict[str, str]
    env: dict[str, str]

    @classmethod
    def open(cls, device: int) -> "Bench":
        env = _child_environment()
        if device:
            env["CUDA_VISIBLE_DEVICES"] = _with_first(device, env)
        found = _probe(env)
        return cls(msgspec.convert(found["machine"], Machine), found["versions"], env)

    def measure(
        self, example: Example, limit: float, on_process: Callable[[], None]
    ) -> Measurement:
        """Script and twin take turns, so that a drifting machine affects both alike."""
        script = Trial(example.fingerprint)
        twin = Trial(fingerprint_file(example.twin)) if example.twin else None
        versions = dict(self.versions)
        worker = [sys.executable, "-B", "-m", "pagelocked.measuring.worker", str(example.script)]
        with tempfile.TemporaryDirectory(prefix="pagelocked-") as scratch:
            folder = Path(scratch)
            for turn in range(PROCESSES):
                script.attempt(lambda: json.loads(process.run(worker, self.env, limit, folder)))
                if script.outcome != "measured":
                    break
                if twin and example.twin:
                    if turn == 0:
                        versions |= self._compile(example.twin, twin, folder)
                    size = script.runs[-1].facts.get("array bytes")
                    command = [str(folder / example.name), *([str(size)] if size else [])]
                    twin.attempt(partial(self._run_twin, command, limit))
                on_process()
        if twin and twin.outcome == "measured" and script.outcome != "measured":
            twin.end("not applicable", "Its script gave no result.")
        return Measurement(
            **vars(script),
            date=datetime.date.today(),
            versions=versions,
            twin=Result(**vars(twin)) if twin else None,
        )

    def _compile(self, source: Path, twin: Trial, folder: Path) -> dict[str, str]:
        """Into `folder`. Returns the compiler's version, for the record."""
        nvcc = twins.find_nvcc()
        if not nvcc:
            twin.end("not applicable", "No nvcc was found.")
            return {}
        try:
            twins.compile_twin(nvcc, source, self.machine.compute_capability, folder, self.env)
            return {"nvcc": twins.nvcc_version(nvcc, self.env)}
        except process.ChildError as error:
            twin.end("failed", f"it did not compile: {error}")
            return {}

    def _run_twin(self, command: list[str], limit: float) -> dict[str, Any]:
        return twins.parse(process.run(command, self.env, limit))


def _child_environment() -> dict[str, str]:
    """Children run in other folders, and must import what this process does."""
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    paths = [str(Path(path).resolve()) for path in paths]
    source = Path(pagelocked.__file__).resolve().parents[1]
    if source.name == "src":
        paths.append(str(source))
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    env.pop("PYTHONOPTIMIZE", None)  # the scripts verify their bytes with `assert`
    return env


def _with_first(device: int, env: dict[str, str]) -> str:
    """The visible GPUs, reordered so that the chosen one is every child's device 0."""
    found = _probe(env, "--count")
    if not 0 <= device < found["count"]:
        raise PagelockedError(f"There is no device {device}: {found['count']} visible, from 0.")
    listed = env.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",")[: found["count"]] if listed else list(map(str, range(found["count"])))
    return ",".join([names.pop(device), *names])


def _probe(env: dict[str, str], *arguments: str) -> dict[str, Any]:
    command = [sys.executable, "-B", "-m", "pagelocked.measuring.probe", *arguments]
    try:
        found: dict[str, Any] = json.loads(process.run(command, env, PROBE_LIMIT).splitlines()[-1])
    except process.ChildError as error:
        raise CudaUnusableError(f"CUDA did not start ({error}): check nvidia-smi.") from error
    if "problem" in found:
        raise CudaUnusableError(found["problem"])
    return found
