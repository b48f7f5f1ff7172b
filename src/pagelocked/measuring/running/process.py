"""Running a child with a time limit, so that neither it nor its own children outlive the call."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path


class ChildError(Exception):
    """The child crashed, hung or returned nonsense."""


class Child(contextlib.ExitStack):
    """A running program, whose standard input stays open and empty until it is released."""

    def __init__(
        self, command: Sequence[str | Path], env: Mapping[str, str], cwd: Path | None = None
    ) -> None:
        super().__init__()
        stdin, gate = os.pipe()
        self._gate = self.enter_context(os.fdopen(gate, "wb"))
        self._streams: tuple[str, str] | None = None
        try:
            self._popen = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            self.close()
            raise ChildError(f"{Path(command[0]).name} did not start: {error.strerror}") from error
        finally:
            os.close(stdin)
        self.callback(_end, self._popen)
        self.enter_context(_watchdog(self._popen))

    def release(self) -> None:
        self._gate.close()

    def wait(self, limit: float, until: Callable[[], bool] = lambda: False) -> None:
        """For it to end, for the condition, or for the time to run out."""
        deadline = time.monotonic() + limit
        while not self._streams and not until() and time.monotonic() < deadline:
            try:
                self._streams = self._popen.communicate(timeout=0.1)
            except subprocess.TimeoutExpired:
                if self._popen.poll() is not None:  # what it left behind holds the pipes open
                    _kill_group(self._popen)

    def finish(self, limit: float) -> str:
        """Its standard output."""
        with self:
            self.release()
            self.wait(limit)
        if not self._streams:
            raise ChildError(f"stopped after the time limit of {limit:g} s")
        (output, errors), status = self._streams, self._popen.returncode
        if status < 0:
            raise ChildError(f"crashed: {signal.strsignal(-status)}")
        if status:
            lines = errors.strip().splitlines() or [f"exited with status {status}"]
            raise ChildError(next((line for line in lines if "error:" in line), lines[-1]))
        return output


def run(
    command: Sequence[str | Path], env: Mapping[str, str], limit: float, cwd: Path | None = None
) -> str:
    """The child's standard output."""
    return Child(command, env, cwd).finish(limit)


def _end(child: subprocess.Popen[str]) -> None:
    _kill_group(child)
    with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
        child.wait(5)


def _kill_group(child: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            child.kill()
        else:
            os.killpg(child.pid, signal.SIGKILL)


@contextlib.contextmanager
def _watchdog(child: subprocess.Popen[str]) -> Iterator[None]:
    """Covers `kill -9` of this process: that closes a pipe, on which a shell is waiting."""
    if sys.platform == "win32":
        yield
        return
    command = ["/bin/sh", "-c", f"read line; kill -s KILL -- -{child.pid}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as shell:
        try:
            yield
        finally:
            shell.kill()
