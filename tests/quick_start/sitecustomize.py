"""On PYTHONPATH, makes the hundreds of Python processes that the tests start do so sooner."""

import gc
import sys

gc.set_threshold(50_000)
# A reader's install lacks it. Where it is present numba loads it, which takes a second.
sys.modules["ml_dtypes"] = None
