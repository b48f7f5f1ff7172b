"""The properties in engine_properties.c, under ThreadSanitizer and under AddressSanitizer."""

import os
import platform
import re
import shutil
import subprocess

import pytest
from stand_in import HERE, SNIPPETS
from support import require

PROPERTIES = re.findall(r"^  PROPERTY\((\w+)\);", (HERE / "engine_properties.c").read_text(), re.M)
# ThreadSanitizer is ten times as slow, so it gets fewer cases, and only where threads meet.
WHERE_THREADS_MEET = (
    "any_spans_arrive",
    "a_slow_transfer_pauses_with_nothing_in_flight",
    "callers_share_it_while_another_releases",
    "any_driver_call_may_fail",
    "a_fork_during_a_transfer_harms_neither_side",
    "workers_sleep_when_idle_and_end_on_release",
)
SEED = os.environ.get("PAGELOCKED_SEED", "1")


def build(folder, sanitizers):
    gcc = [require(shutil.which("gcc"), "gcc"), "-std=c11", "-g1", f"-fsanitize={sanitizers}"]
    gcc += ["-fno-sanitize-recover=all", "-Wall", "-Wextra", "-Wconversion", "-Werror"]
    engine = ["-O1", "-include", HERE / "visible_stores.h", "-c", SNIPPETS / "transfer.c"]
    subprocess.run([*gcc, *engine], cwd=folder, check=True)
    sources = [HERE / "engine_properties.c", HERE / "stand_in_driver.c", "transfer.o"]
    linking = ["-rdynamic", "-Wl,--wrap=dlopen,--wrap=pthread_create", "-ldl", "-lpthread"]
    subprocess.run([*gcc, "-I", SNIPPETS, *sources, *linking], cwd=folder, check=True)
    # An older sanitizer cannot cope with a newer kernel's random addresses.
    fixed = ["setarch", platform.machine(), "-R"]
    can_fix = shutil.which("setarch") and subprocess.run([*fixed, "true"]).returncode == 0
    return [*(fixed if can_fix else []), folder / "a.out"]


@pytest.fixture(scope="session")
def address_sanitized(tmp_path_factory):
    return build(tmp_path_factory.mktemp("address"), "address,undefined")


@pytest.fixture(scope="session")
def thread_sanitized(tmp_path_factory):
    return build(tmp_path_factory.mktemp("thread"), "thread")


def check(program, name, effort):
    done = subprocess.run(
        [*program, name, SEED, str(effort)],
        env={**os.environ, "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.xdist_group("address sanitizer")
@pytest.mark.parametrize("name", PROPERTIES)
def test_under_address_sanitizer(address_sanitized, name):
    check(address_sanitized, name, effort=10)


@pytest.mark.xdist_group("thread sanitizer")
@pytest.mark.parametrize("name", WHERE_THREADS_MEET)
def test_under_thread_sanitizer(thread_sanitized, name):
    check(thread_sanitized, name, effort=1)
