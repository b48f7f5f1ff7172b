"""A one-question book with made-up results, and ways to run the product on it."""

import ast
import contextlib
import datetime
import functools
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import yaml
from typer.testing import CliRunner

from pagelocked import cli
from pagelocked.checking.book import Book
from pagelocked.cli import app
from pagelocked.records import storage
from pagelocked.records.schema import FORMAT, Link, Machine, Measurement, Record, Run, Timing
from pagelocked.rendering.building import site, strict
from pagelocked.sources.fingerprint import fingerprint_file
from pagelocked.sources.project import Project

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(ROOT.glob("examples/*.py"))
SNIPPETS = sorted(ROOT.glob("snippets/*.py"))
TWINS = sorted(ROOT.glob("examples/cuda/*.cu"))
PAGE = "questions/demo.md"
SNIPPET_PAGE = "snippets/speed-up.md"
FASTER = {"says": "Fast beats slow.", "check": 'rate("fast") > 1.2 * rate("slow")'}
BODY = """
# Is it faster?

It ran at {{ rate("fast") | gbps }}.

{% call(m) per_machine() %}
{{ m.lines(["fast", "slow"], "Speed", ceiling=true) }}
{{ m.bars(["fast", "slow"], "Speed", ceiling=true) }}
Mapping: {{ m.fact("mapping") }}
{% endcall %}

{{ claims() }}
{{ script() }}
"""


@functools.cache
def real_book():
    return Book(Project(ROOT))


def fullest_record():
    """A copy of the shipped record with the most current results: another may be out of date."""
    book = real_book()
    current = [each.file.path for page in book.questions for each in book.shipped_results(page)]
    return storage.load(max(sorted({*current}), key=current.count))


def machine(**changes):
    fields = dict(
        label="Made-up",
        gpu="Made-up GPU",
        compute_capability=9.0,
        gpu_bytes=2**34,
        integrated=False,
        link=Link(4, 16, 4, 16),
        cpu="Made-up CPU",
        cores=4,
        ram_bytes=2**35,
        numa_nodes=1,
        huge_pages="always",
        virtual=False,
    )
    return Machine(**(fields | changes))


def made_up_run(fast=20, slow=5, **facts):
    """Rates in GB/s."""
    timings = [
        Timing(series, size, size, [size / rate / 1e9])
        for series, rate in [("fast", fast), ("slow", slow)]
        for size in (4096, 2**20)
    ]
    return Run({"mapping": "anonymous", "pinned": True, **facts}, timings)


def made_up_profile(on=None, rates=None, facts=None, numpy="2.4.6", size=2**28, jitter=(1, 1, 1)):
    """A record with only a short profile, by default a healthy one. Rates in GB/s."""
    rates = {
        **{"pinned upload": 25, "pinned download": 26, "memcpy": 10},
        **{"pageable upload": 8, "pageable download": 11},
        **dict.fromkeys(["allocate pinned", "free pinned", "register", "unregister"], 5),
        **(rates or {}),
    }
    usual = {"WSL": False, "percent busy beforehand": 0, "GPU's node": 0, "pinned memory's node": 0}
    usual |= dict.fromkeys(["shared memory bytes", "MemAvailable bytes"], 2**33)
    usual |= dict.fromkeys(["free GPU bytes", "MemFree bytes"], 7 * 2**30)
    runs = [
        Run(
            usual | (facts or {}),
            [
                Timing(series, x, x, [factor * x / rate / 1e9])
                for series, rate in rates.items()
                for x in (4096, size)
            ],
        )
        for factor in jitter
    ]
    profile = Measurement(
        outcome="measured",
        fingerprint="0",
        runs=runs,
        date=datetime.date(2026, 1, 2),
        versions={"driver": "1.0", "numpy": numpy},
    )
    return Record(FORMAT, on or machine(), profile)


def saved(record, path):
    storage.save(record, path)
    return path


def pagelocked(*arguments):
    """Returns what it prints, and raises its errors."""
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def run_here(*arguments, cwd):
    """As `python("-m", "pagelocked", ...)`, but in this process, where MkDocs is loaded already."""

    def run_mkdocs(project, scratch, records):
        out, *records = (path.absolute() for path in [scratch / "site", *records])
        return strict.faults_of_build(project.root, out, records)

    output = io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        pytest.raises(SystemExit) as stop,
    ):
        patch.chdir(cwd)
        patch.setattr(sys, "argv", ["pagelocked", *map(str, arguments)])
        patch.setattr(signal, "signal", lambda *_: None)
        patch.setattr(site, "_run_mkdocs", run_mkdocs)
        cli.main()
    return subprocess.CompletedProcess(arguments, stop.value.code, output.getvalue())


def eventually(condition):
    return any(condition() or time.sleep(0.05) for _ in range(600))


def function(source, name):
    """Its code, without comments or layout."""
    return ast.unparse(next(n for n in ast.parse(source).body if getattr(n, "name", "") == name))


class Demo:
    def __init__(self, root):
        self.root = root
        self.script, self.page = root / "examples/demo.py", root / "docs" / PAGE
        self.shipped = root / "results/h200.json"
        for folder in ("docs/questions", "examples/cuda", "snippets", "results"):
            (root / folder).mkdir(parents=True)
        for folder in ("docs/assets", "docs/templates"):
            shutil.copytree(ROOT / folder, root / folder)
        config = (ROOT / "mkdocs.yml").read_text()
        before, after = config[: config.index("nav:")], config[config.index("exclude_docs:") :]
        after = re.sub(r"  - mkdocs-jupyter.*\n", "", after)  # slow to import, and no notebook here
        (root / "mkdocs.yml").write_text(f"{before}nav: [index.md, {PAGE}]\n{after}")
        (root / "docs/index.md").write_text('# Home\n\n{{ lead("demo").rate("slow") | gbps }}\n')
        self.script.write_text('def measure():\n    return {"facts": {"answer": 1}}\n')
        self.write_page()
        self.write_record(self.shipped)

    def write_page(self, claims=(FASTER,), body=BODY, **front):
        front = yaml.safe_dump({"example": "demo", "claims": list(claims), **front})
        self.page.write_text(f"---\n{front}---\n{body}")

    def write_record(self, path, runs=None, on=None, **changes):
        fields = dict(
            outcome="measured",
            fingerprint=fingerprint_file(self.script),
            runs=[made_up_run()] * 3 if runs is None else runs,
            date=datetime.date(2026, 1, 2),
            versions={"driver": "1.0"},
        )
        result = Measurement(**(fields | changes))
        storage.save(Record(FORMAT, on or machine(), examples={"demo": result}), path)
        return path

    def add_snippet(self, front=""):
        """With its page and its GPU test, which no record has seen yet."""
        snippet = self.root / "snippets/speed_up.py"
        snippet.write_text("def speed_up():\n    return 2\n")
        for folder in ("docs/snippets", "tests/gpu"):
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        body = "# Speed up\n\n## Verified on\n\n{{ verified_on() }}\n\n{{ listing() }}\n"
        (self.root / "docs" / SNIPPET_PAGE).write_text(
            f"---\ndescription: Fast.\n{front}---\n{body}"
        )
        (self.root / "tests/gpu/test_speed_up.py").write_text(
            "import pytest\nfrom speed_up import speed_up\n"
            "@pytest.mark.gpu\ndef test_it(): assert speed_up() == 2\n"
        )
        (self.root / "pytest.ini").write_text(
            "[pytest]\naddopts = --codeblocks\nmarkers = gpu\npythonpath = snippets\n"
        )
        config = self.root / "mkdocs.yml"
        config.write_text(config.read_text().replace(f"{PAGE}]", f"{PAGE}, {SNIPPET_PAGE}]"))
        return snippet

    def add_c_half(self):
        """Of the snippet. Like a real one, it gives C++ only its declarations."""
        half = self.root / "snippets/speed_up.c"
        half.write_text(
            '#ifdef __cplusplus\nextern "C" int speed_up(void);\n'
            "#else\nint speed_up(void) { return 2; }\n#endif\n"
        )
        return half

    def add_twin(self):
        """One that uses the C half."""
        twin = self.root / "examples/cuda/demo.cu"
        twin.write_text(
            '#include <stdio.h>\n#include "speed_up.c"\n'
            'int main() { printf("factor: %d\\n", speed_up()); }\n'
        )
        return twin

    def faults(self):
        """Of a strict build into `site/`, in this process."""
        with mock.patch.dict(os.environ):
            return strict.faults_of_build(self.root, self.root / "site")

    def pagelocked(self, *arguments):
        return run_here(*arguments, cwd=self.root)

    def built(self, name="questions/demo.html"):
        return (self.root / "site" / name).read_text()


def python(*arguments, cwd=ROOT, env=None, **options):
    """Standard output and error together, in `stdout`."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "NO_MKDOCS_2_WARNING": "1", **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
        **options,
    )


def third_party_imports(file):
    imported = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module)
    return {name.partition(".")[0] for name in imported} - sys.stdlib_module_names


def require(found, name):
    if not found and os.environ.get("PAGELOCKED_REQUIRE_TOOLS") == "1":
        pytest.fail(f"{name} is required in this run")
    return found or pytest.skip(f"{name} is not installed")
