"""A record that holds the profile alone, for `pagelocked doctor`."""

from contextlib import closing

from pagelocked import terminal
from pagelocked.errors import PagelockedError
from pagelocked.measuring import schedule
from pagelocked.measuring.bench import Bench
from pagelocked.project import SHORT_PROFILE
from pagelocked.record import FORMAT, Record

LIMIT = 120


def measure_profile(device: int) -> Record:
    with terminal.stderr.status("Measuring"):
        bench = Bench.open(device, kernels=False)
        results = schedule.measure_each(bench, [SHORT_PROFILE], LIMIT, lambda *_: None)
        with closing(results):
            [(_, profile, _)] = results
    if profile.failure:
        raise PagelockedError(f"Measuring {bench.machine.gpu} failed: {profile.failure}")
    return Record(FORMAT, bench.machine, profile)
