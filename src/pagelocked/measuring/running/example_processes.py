"""One example's fresh processes and its twin, from their start to their result."""

import datetime
import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from pagelocked.measuring.running import process, twins
from pagelocked.measuring.running.chosen_gpu import ChosenGpu
from pagelocked.measuring.running.partial_result import PartialResult
from pagelocked.records.schema import Measurement
from pagelocked.sources.fingerprint import fingerprint_file
from pagelocked.sources.scripts import Example

PROCESSES = 3
CANNOT_REGISTER = "This script pins memory in place, and the driver forbids that here."


def processes_for(example: Example) -> int:
    """Timings vary from one process to the next, so only they are repeated."""
    return PROCESSES if example.declared.timed else 1


class ExampleProcesses(ExitStack):
    """Whatever was not started early starts when it is needed."""

    def __init__(self, gpu: ChosenGpu, example: Example, limit: float) -> None:
        super().__init__()
        self.example, self._gpu, self._limit = example, gpu, limit
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="pagelocked-")))
        self._program = self._folder / example.name
        self._nvcc = twins.find_nvcc() if example.twin else None
        self._workers: dict[int, process.Child] = {}
        self._compiler: process.Child | None = None
        self._is_ruled_out = example.declared.registers and not gpu.can_register
        self.sizes_changed = False

    def start_early(self) -> None:
        """The workers load their libraries and then wait, with no context on the GPU."""
        if self._is_ruled_out:
            return
        with suppress(process.ChildError):  # it happens again in `measure`, which reports it
            for turn in range(processes_for(self.example)):
                self._worker(turn)
            self._compilation()

    def wait_until_idle(self) -> None:
        """Stops whatever is still busy at its time limit, since it would disturb the timings."""
        for turn, worker in self._workers.items():
            worker.wait(self._limit, until=self._ready_file(turn).exists)
            if not self._ready_file(turn).exists():
                while self._workers:
                    self._workers.popitem()[1].close()
                break
        if self._compiler:
            self._compiler.wait(twins.COMPILE_LIMIT)
            self._compiler.close()

    def release_all(self) -> None:
        for worker in self._workers.values():
            worker.release()

    def measure(self, on_process: Callable[[], None]) -> Measurement:
        """Script and twin take turns, so that a drifting machine affects both alike."""
        example, versions = self.example, dict(self._gpu.versions)
        script = PartialResult(example.fingerprint)
        twin = PartialResult(fingerprint_file(example.twin)) if example.twin else None
        if self._is_ruled_out:
            script.end("not applicable", CANNOT_REGISTER)
        for turn in range(processes_for(example)):
            script.attempt(partial(self._run_script, turn))
            if script.outcome != "measured":
                break
            if twin:
                versions |= {} if turn else self._compile(twin)
                twin.attempt(partial(self._run_twin, script.runs[-1].facts.get("array bytes")))
            on_process()
        for each in filter(None, [script, twin]):
            if not example.declared.timed and any(run.timings for run in each.runs):
                each.end("failed", "it has timings, so it may not declare `timed = false`")
        self.sizes_changed = script.sizes_changed
        if twin and twin.outcome == "measured" and script.outcome != "measured":
            twin.end("not applicable", "Its script gave no result.")
        return Measurement(
            **asdict(script.result()),
            date=datetime.date.today(),
            versions=versions,
            twin=twin.result() if twin else None,
        )

    def _ready_file(self, turn: int) -> Path:
        return self._folder / f"ready-{turn}"

    def _worker(self, turn: int) -> process.Child:
        if turn not in self._workers:
            module = [sys.executable, "-m", "pagelocked.measuring.running.worker"]
            files = map(str, [self.example.script, self._ready_file(turn)])
            command = [*module, *files, *self.example.declared.peers]
            child = process.Child(command, self._gpu.env, self._folder)
            self._workers[turn] = self.enter_context(child)
        return self._workers[turn]

    def _compilation(self) -> process.Child | None:
        if self._nvcc and self.example.twin and not self._compiler:
            capability = self._gpu.machine.compute_capability
            command = twins.compile_command(
                self._nvcc, self.example.twin, capability, self._program
            )
            self._compiler = self.enter_context(process.Child(command, self._gpu.env))
        return self._compiler

    def _compile(self, twin: PartialResult) -> dict[str, str]:
        """Returns the compiler's version, for the record."""
        try:
            if self._nvcc and (compiler := self._compilation()):
                compiler.finish(twins.COMPILE_LIMIT)
                return {"nvcc": twins.nvcc_version(self._nvcc, self._gpu.env)}
            twin.end("not applicable", "No nvcc was found.")
        except process.ChildError as error:
            twin.end("failed", f"it did not compile: {error}")
        return {}

    def _run_script(self, turn: int) -> Any:
        return json.loads(self._worker(turn).finish(self._limit))

    def _run_twin(self, size: object) -> dict[str, Any]:
        command = [str(self._program), *([str(size)] if size else [])]
        return twins.parse(process.run(command, self._gpu.env, self._limit))
