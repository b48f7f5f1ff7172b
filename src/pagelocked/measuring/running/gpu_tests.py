"""Running a checkout's GPU tests and code blocks, for the record."""

import datetime
import json
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from pagelocked.errors import PagelockedError
from pagelocked.measuring.running import process
from pagelocked.measuring.running.privacy import scrub
from pagelocked.records.schema import Verification
from pagelocked.sources.gpu_checks import gpu_checks, owner
from pagelocked.sources.project import Project
from pagelocked.terminal import python_command

LIMIT = 1800


def require_tests(project: Project) -> None:
    if not project.has_tests:
        raise PagelockedError("--tests works only in a checkout: an install has no tests.")
    if not (find_spec("pytest") and find_spec("pytest_codeblocks")):
        install = python_command("pip", "install", "pytest", "pytest-codeblocks")
        raise PagelockedError(f"--tests needs pytest: run {install}.")


def run(root: Path, env: dict[str, str], names: list[str]) -> dict[str, Verification]:
    """Outcomes for the named test files and blocks. One that never reports has failed."""
    fingerprints, today = gpu_checks(root), datetime.date.today()
    files = sorted({name.partition("::")[0] for name in names})
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "gpu",
        "-p",
        "pagelocked.measuring.running.reporter",
    ]
    with tempfile.TemporaryDirectory(prefix="pagelocked-") as scratch:
        log = Path(scratch, "outcomes")
        log.touch()
        env = {**env, "PAGELOCKED_REQUIRE_GPU": "1", "PAGELOCKED_OUTCOMES": str(log)}
        stopped = "pytest did not run it"
        try:
            process.run([*command, *files], env, LIMIT, root)
        except process.ChildError as error:
            stopped = f"pytest stopped: {error}"
        reports = dict(json.loads(line) for line in log.read_text().splitlines())
    reported = {owner(name) for name in reports}
    silent = [name for name in names if name not in reported]
    silent += [name for name, report in reports.items() if report is None]
    reports |= {name: ["failed", stopped] for name in silent}
    results = {}
    for name, report in reports.items():
        if owner(name) in fingerprints:
            outcome, reason = report
            results[name] = Verification(outcome, fingerprints[owner(name)], today, scrub(reason))
    return results
