"""Asking nvidia-smi for what the driver's own interface does not tell."""

import shutil
import subprocess
import time
from collections.abc import Callable


def ask(
    uuid: str, fields: list[str], meanwhile: Callable[[], object] = lambda: time.sleep(0.005)
) -> dict[str, str]:
    """Nothing where there is no nvidia-smi, or where it fails."""
    if not shutil.which("nvidia-smi"):
        return {}
    query = [f"--id={uuid}", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as smi:
        while smi.poll() is None:
            meanwhile()
        answers = smi.communicate()[0].strip().split(", ")
    return dict(zip(fields, answers, strict=False)) if smi.returncode == 0 else {}
