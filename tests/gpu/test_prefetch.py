"""The prefetcher that "Why does my GPU wait for data?" offers, with a loader that reuses memory."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.gpu

RUNS = "examples/gpu_waits_for_data.py"
SCRIPT = Path(__file__).parents[2] / RUNS


@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "pageable"])
def test_a_loader_may_refill_its_tensors_and_arrays(pinned):
    torch = pytest.importorskip("torch")
    spec = importlib.util.spec_from_file_location(SCRIPT.stem, SCRIPT)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    script.torch = torch
    tensor, array = torch.empty(2**24, dtype=torch.int32, pin_memory=pinned), np.empty(4, int)

    def loader():
        for step in range(1, 9):
            tensor[-1] = array[:] = step  # first the end, which an upload reads last
            yield tensor.fill_(step), array

    seen = [
        (on_gpu.is_cuda, on_gpu.unique().tolist(), np.unique(on_cpu).tolist())
        for on_gpu, on_cpu in script.prefetch(loader())
    ]
    assert seen == [(True, [step], [step]) for step in range(1, 9)]
