"""The notebook that readers run. Its file is its cells in order, as another test shows."""

import runpy
import warnings
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

RUNS = "docs/notebooks/your-gpu.py"
NOTEBOOK = Path(__file__).parents[2] / RUNS


def test_every_cell_runs_and_gives_its_results(capsys, monkeypatch):
    plt, charts = pytest.importorskip("matplotlib.pyplot"), []
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: charts.append(plt.gca().get_lines()))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        sizes = runpy.run_path(str(NOTEBOOK))["sizes"]
    printed = capsys.readouterr().out
    assert [[len(line.get_ydata()) for line in chart] for chart in charts] == [[len(sizes)] * 2]
    assert (printed.count("pinning takes"), printed.count("passes: ")) == (len(sizes), 6)
    assert not [each for each in warned if issubclass(each.category, UserWarning)]
