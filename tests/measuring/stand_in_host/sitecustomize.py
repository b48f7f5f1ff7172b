"""On PYTHONPATH, makes every Python process see the host that STAND_IN_HOST describes."""

import json
import mmap
import os
import pathlib
import platform
import runpy
import shutil

runpy.run_path(str(pathlib.Path(__file__).parents[2] / "quick_start/sitecustomize.py"))

HOST = json.loads(os.environ["STAND_IN_HOST"])
read_text, disk_usage = pathlib.Path.read_text, shutil.disk_usage


def stand_in_text(path, *arguments, **options):
    return HOST["files"].get(str(path)) or read_text(path, *arguments, **options)


def stand_in_usage(path):
    usage = disk_usage(path)
    return usage._replace(total=HOST["shm_bytes"]) if str(path) == "/dev/shm" else usage


pathlib.Path.read_text, shutil.disk_usage = stand_in_text, stand_in_usage
platform.release = lambda: HOST["release"]
mmap.PAGESIZE = HOST["page_bytes"]
