import copy
import json
import random

from support import made_up_profile, pagelocked, saved

from pagelocked.errors import PagelockedError
from pagelocked.records import storage


def mutate(node, rng):
    """Drops or replaces one value, at any depth."""
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.9:
        mutate(node[key], rng)
    elif rng.random() < 0.3:
        del node[key]
    else:
        node[key] = rng.choice([0, 1, -1, 1e-15, 1e6, 1e30, 2**62, "", "x", True, None, [], {}])


def test_a_damaged_record_gives_a_result_or_one_clear_error(demo, monkeypatch):
    monkeypatch.chdir(demo.root)
    whole = made_up_profile(jitter=(1,))
    whole.examples = storage.load(demo.shipped).examples
    good, bad = saved(whole, demo.root / "good.json"), demo.root / "bad.json"
    rng, raw, outcomes = random.Random(0), json.loads(good.read_text()), []
    for _ in range(300):
        mutate(damaged := copy.deepcopy(raw), rng)
        bad.write_text(json.dumps(damaged))
        try:
            outcomes.append(bool(pagelocked("compare", good, bad) and pagelocked("doctor", bad)))
        except PagelockedError as error:
            assert "bad.json" in str(error)
            outcomes.append(False)
    assert set(outcomes) == {True, False}
