"""One program's result while it is being gathered, a process at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from pagelocked.measuring.running.privacy import scrub
from pagelocked.measuring.running.process import ChildError
from pagelocked.records.schema import Result, Run


@dataclass
class PartialResult:
    fingerprint: str
    outcome: Literal["measured", "not applicable", "failed"] = "measured"
    reason: str = ""
    runs: list[Run] = field(default_factory=list)
    sizes_changed: bool = False

    def result(self) -> Result:
        return Result(
            outcome=self.outcome, reason=self.reason, fingerprint=self.fingerprint, runs=self.runs
        )

    def attempt(self, run_process: Callable[[], object]) -> None:
        """Adds a process's result, unless an earlier process has ended it."""
        if self.outcome != "measured":
            return
        try:
            returned = run_process()
            if isinstance(returned, dict) and "not_applicable" in returned:
                self.end("not applicable", str(returned["not_applicable"]))
            else:
                self.runs.append(self._tidy(msgspec.convert(returned, Run)))
        except ChildError as error:
            self.end("failed", str(error))
        except (ValueError, msgspec.ValidationError) as error:
            self.end("failed", f"its result is not valid: {error}")

    def end(self, outcome: Literal["not applicable", "failed"], reason: str) -> None:
        self.outcome, self.reason, self.runs = outcome, scrub(reason), []

    def _tidy(self, run: Run) -> Run:
        if not run.facts and not run.timings:
            raise ValueError("it holds neither facts nor timings")
        if self.runs and run.points != self.runs[0].points:
            self.sizes_changed = True
            raise ValueError("the sizes changed between processes; is memory running short?")
        for name, value in run.facts.items():
            run.facts[name] = scrub(value) if isinstance(value, str) else value
        for timing in run.timings:
            timing.seconds = [float(f"{seconds:.5g}") for seconds in timing.seconds]
        return run
