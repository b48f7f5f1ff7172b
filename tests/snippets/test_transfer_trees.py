"""`upload_all` and `download_all`."""

from collections import OrderedDict, UserDict, defaultdict, namedtuple
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from stand_in import DeviceArray, noise, same

pytestmark = pytest.mark.xdist_group("stand-in")

Pair = namedtuple("Pair", "first second")
A, B, C = noise((3, 4), "f4", 1), noise(70_000, "i2", 2), noise((), "f8", 3)


def described(tree):
    if isinstance(tree, DeviceArray):
        return "device", described(tree.memory)
    if isinstance(tree, np.ndarray):
        return tree.shape, tree.dtype, tree.tobytes()
    if isinstance(tree, dict):
        return type(tree), [(key, described(value)) for key, value in tree.items()]
    return (type(tree), [*map(described, tree)]) if isinstance(tree, list | tuple) else tree


def nested(leaf):
    inner = OrderedDict(z=[leaf(A), (leaf(B), None)], a=Pair(leaf(C), "text"))
    return {"inner": inner, 3: defaultdict(list, x=leaf(A.T)), "none": [leaf(A[:0]), {}, ()]}


def test_a_tree_keeps_its_structure_its_classes_and_its_other_leaves(transfer, gpus):
    tree = nested(np.asarray)
    on_gpu = transfer.upload_all(tree)
    assert described(on_gpu) == described(nested(gpus.holding))
    assert described(transfer.download_all(on_gpu)) == described(nested(np.asarray))
    assert described(tree) == described(nested(np.asarray))


def test_a_state_dict_keeps_its_metadata(engine):
    state = OrderedDict(weight=A)
    state._metadata = {"version": 2}
    assert engine.download_all(engine.upload_all(state))._metadata == {"version": 2}


def test_what_is_already_there_passes_through(engine, gpus):
    array_class = type("Tensor", (), {"__cuda_array_interface__": property()})
    device, others = gpus.holding(A), [np.float32(1), array_class, object(), b"bytes"]
    for move, there in ((engine.upload_all, device), (engine.download_all, A)):
        leaves = [there, *others]
        assert [*map(id, move(leaves))] == [*map(id, leaves)]
    assert gpus["copies"] == 0


def test_a_lone_array_is_a_tree_and_a_list_is_one_array_to_upload(engine):
    assert same(engine.download_all(engine.upload_all(A)), A)
    assert same(engine.upload([A, A]).memory, np.stack([A, A]))


def test_only_the_same_view_of_the_same_memory_is_tied(transfer):
    square = noise((4, 4), "f4")
    views = [square, square[...], square.T, square[:2], square.view("i4"), square.copy()]
    on_gpu = transfer.upload_all(views)
    back = transfer.download_all([DeviceArray(each.memory) for each in on_gpu])
    for moved in (on_gpu, back):
        assert moved[0] is moved[1] and len({*map(id, moved)}) == 5
    assert described(back) == described(views)


def test_out_is_filled_and_returned(transfer, gpus):
    on_gpu, on_host = nested(gpus.blank_like), nested(np.zeros_like)
    assert transfer.upload_all(nested(np.asarray), on_gpu) is on_gpu
    assert transfer.download_all(on_gpu, on_host) is on_host
    assert described(on_host) == described(nested(np.asarray))


def test_out_is_paired_by_key_and_other_leaves_come_from_the_tree(engine, gpus):
    out = {"epoch": 1, "step": np.zeros_like(C), "a": np.zeros_like(A)}
    result = engine.download_all({"a": gpus.holding(A), "step": C, "epoch": 2}, out)
    assert result["a"] is out["a"] and result["step"] is out["step"]
    assert described(result) == described({"a": A, "step": C, "epoch": 2})


def test_a_scalar_that_out_keeps_on_the_host_is_filled_there(engine, gpus):
    out = {"step": np.array(0.0), "on the GPU": gpus.blank_like(np.array(0.0))}
    assert engine.upload_all({"step": np.array(7.0), "on the GPU": np.array(8.0)}, out) is out
    assert out["step"] == 7 and out["on the GPU"].memory == 8


def test_a_tied_source_fills_every_destination(engine, gpus):
    out = engine.upload_all([A, A], [gpus.blank_like(A), gpus.blank_like(A)])
    assert same(out[0].memory, A) and same(out[1].memory, A)


@pytest.mark.parametrize(
    ("leaf", "place", "message"),
    [
        (B, lambda like: [like(A)], r"tree\['b'\]\[0\]: `out` does not match"),
        (B, lambda like: [None], r"tree\['b'\]\[0\]: `out` has None"),
        (B, lambda like: [B], r"tree\['b'\]\[0\]: `out` must be an array on the GPU"),
        (B, lambda like: [], r"Only one of `tree` and `out` has \['b'\]\[0\]"),
        (B, lambda like: [like(B), 1], r"Only one of `tree` and `out` has \['b'\]\[1\]"),
        (5, lambda like: [like(B)], r"tree\['b'\]\[0\]: `out` has more to fill here"),
        (np.array([None]), lambda like: [like(B)], r"tree\['b'\]\[0\]: .*Python objects"),
        (np.ma.array(B), lambda like: [like(B)], r"tree\['b'\]\[0\]: The mask"),
    ],
)
def test_a_refusal_names_the_path_and_nothing_is_written(engine, gpus, leaf, place, message):
    out = {"a": gpus.blank_like(A), "b": place(gpus.blank_like)}
    with pytest.raises((TypeError, ValueError), match=message):
        engine.upload_all({"a": A, "b": [leaf]}, out)
    assert not out["a"].memory.any()


def test_a_refused_download_writes_nothing_on_the_host_either(engine, gpus):
    out = [np.zeros_like(A), np.zeros_like(A), np.zeros(1)]
    with pytest.raises(ValueError, match=r"tree\[2\]"):
        engine.download_all([A, gpus.holding(A), gpus.holding(B)], out)
    assert not np.any(out[:2])


def test_a_tree_is_one_native_call_and_one_wait(engine, gpus, monkeypatch):
    monkeypatch.setattr(engine, "_PAUSE_AFTER_MS", 0)
    library = Mock(wraps=engine._engine())
    monkeypatch.setattr(engine, "_engine", Mock(return_value=library))
    arrays = [noise(100 * n, seed=n) for n in range(100)]
    assert described(engine.download_all(engine.upload_all(arrays))) == described(arrays)
    assert [call[0] for call in library.method_calls] == ["transfer_upload", "transfer_download"]
    assert gpus["context_waits"] == 2


def test_a_tree_may_span_gpus(transfer, gpus):
    arrays = [noise(90_000, seed=n) for n in range(8)]
    out = [gpus.blank_like(arrays[0], gpu=n // 2 % 2, pool=n % 3 == 0) for n in range(8)]
    assert described(transfer.download_all(transfer.upload_all(arrays, out))) == described(arrays)


def test_any_mapping_is_walked(engine, gpus, tmp_path):
    np.savez(tmp_path / "weights.npz", a=A, b=B)
    with np.load(tmp_path / "weights.npz") as file:
        for tree, kind in [(file, dict), (UserDict(a=A, b=B), UserDict)]:
            sent, out = engine.upload_all(tree), {"a": gpus.blank_like(A), "b": gpus.blank_like(B)}
            assert type(sent) is kind and engine.upload_all(tree, out) is out
            assert all(same(t["a"].memory, A) and same(t["b"].memory, B) for t in (sent, out))


def test_what_holds_arrays_out_of_reach_is_not_passed_off_as_sent(engine, gpus):
    with pytest.raises(TypeError, match="no array to upload"):
        engine.upload_all(SimpleNamespace(a=A), {"a": gpus.blank_like(A)})
    with pytest.raises(TypeError, match="state_dict"):
        engine.upload_all(SimpleNamespace(state_dict=dict))


def test_one_memory_in_two_byte_orders_is_not_tied(engine):
    views = [B, B.view(B.dtype.newbyteorder())]
    assert [each.memory.tolist() for each in engine.upload_all(views)] == [
        v.tolist() for v in views
    ]
