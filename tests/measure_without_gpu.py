"""`pagelocked`, with a made-up machine in place of the probe, so that the runner needs no GPU."""

import json
import os
from pathlib import Path

from pagelocked import cli
from pagelocked.measuring import runner
from pagelocked.measuring.running import chosen_gpu, schedule
from pagelocked.sources.scripts import Example


def probe(env, *arguments):
    gpu = f"Made-up GPU {env.get('CUDA_VISIBLE_DEVICES', '0').split(',')[0]}"
    machine = json.loads(env["FAKE_MACHINE"]) | {"gpu": gpu}
    versions = {"driver": "<b>1.0", **dict.fromkeys(env.get("FAKE_PEERS", "").split(), "1.0")}
    return {"count": 3, "machine": machine, "versions": versions, "can_register": True}


def stand_in(replace=setattr):
    replace(chosen_gpu, "_probe", probe)
    replace(runner, "PROFILE", Example(Path(os.environ["FAKE_PROFILE"])))
    replace(schedule, "examples_at_once", lambda _: int(os.environ.get("FAKE_AT_ONCE", "5")))


if __name__ == "__main__":
    stand_in()
    cli.main()
