"""Objects other than plain tensors in torch and Paddle files."""

import argparse
import collections
import copyreg
import datetime
import enum
import functools
import io
import operator
import os
import pathlib
import pickle
import random
import subprocess
import tracemalloc
import types
import typing

import ml_dtypes
import numpy as np
import pytest
import torch

from averager import AveragerError, FormatError, OutputError, average, plan
from averager.backends.pickles.lists import MIN_PACKED_LENGTH, LongList
from averager.formats import registry
from averager.storage.places import Place
from tests.errors import expect_error
from tests.frameworks import make_layer

Pair = collections.namedtuple("Pair", "weight count")


class Color(enum.Enum):
    RED = 1


class StoredCall:
    """Pickles as the given call."""

    def __init__(self, *reduce_value):
        self.reduce_value = reduce_value

    def __reduce_ex__(self, protocol):
        return self.reduce_value

    def __call__(self):
        """Makes an instance a valid callee for pickle."""


def average_generated(make_checkpoint, **save_options):
    """Save the checkpoints for the values 1 and 2, and load their average."""
    for value in (1, 2):
        torch.save(make_checkpoint(value), f"{value}.pt", **save_options)
    return torch.load(average(["1.pt", "2.pt"], output="mean.pt").output, weights_only=False)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("dtype, order", [("<f2", "C"), ("<f4", "F"), (">f8", "C")])
def test_numpy_arrays_are_averaged_and_stay_arrays(protocol, dtype, order):
    values = np.arange(600).reshape(20, 30)

    def make_checkpoint(value):
        return {"model": make_layer(value), "head": {"weight": np.array(values * value, dtype, order=order)}}

    output = average_generated(make_checkpoint, pickle_protocol=protocol)["head"]["weight"]
    assert type(output) is np.ndarray and output.dtype.name == np.dtype(dtype).name and output.flags.writeable
    assert np.array_equal(output, values * 1.5)


@pytest.mark.parametrize("axes", [(1, 0, 2), (2, 0, 1), (1, 2, 0), (2, 1, 0)])
@pytest.mark.parametrize("protocol", [4, 5])
def test_transposed_arrays_are_averaged_in_their_own_order(axes, protocol):
    values = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
    output = average_generated(
        lambda value: make_layer(value) | {"conv.weight": (values * value).transpose(axes)},
        pickle_protocol=protocol,
    )
    assert np.array_equal(output["conv.weight"], values.transpose(axes) * 1.5)


def test_protocol_5_array_is_not_loaded_into_memory():
    pathlib.Path("a.pkl").write_bytes(pickle.dumps({"fc.weight": np.ones(1 << 20, np.float32)}, 5))
    registry.load_document(Place("a.pkl"))  # imports the backend
    tracemalloc.start()
    tensor = registry.load_document(Place("a.pkl")).tree["fc.weight"]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < tensor.nbytes / 10 and (tensor.to_numpy() == 1).all()


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("protocol", [2, 5])
def test_ml_dtypes_arrays_are_averaged_and_keep_their_dtype(dtype, protocol):
    def make_checkpoint(value):
        return {"model": make_layer(value), "head": {"weight": np.full((20, 30), value, dtype)}}

    weight = average_generated(make_checkpoint, pickle_protocol=protocol)["head"]["weight"]
    assert weight.dtype == dtype and weight.tolist() == [[1.5] * 30] * 20


def test_plain_pickle_of_ml_dtypes_arrays_keeps_their_dtype():
    for value in (1, 2):
        pathlib.Path(f"{value}.pkl").write_bytes(pickle.dumps({"w": np.full(3, value, ml_dtypes.bfloat16)}))
    average(["1.pkl", "2.pkl"], output="mean")
    weight = pickle.loads(pathlib.Path("mean").read_bytes())["w"]
    assert weight.dtype == ml_dtypes.bfloat16 and weight.tolist() == [1.5] * 3


def test_ml_dtypes_scalar_is_a_score():
    for epoch, loss in [(1, 0.25), (2, 0.5)]:
        torch.save({"model": make_layer(epoch), "val_loss": ml_dtypes.bfloat16(loss)}, f"epoch{epoch}.pt")
    assert average(".", best=1)["fc.bias"].tolist() == [1, 1]


def test_sub_byte_weights_are_rejected_instead_of_copied():
    with pytest.raises(FormatError) as caught:
        average_generated(lambda value: make_layer(value) | {"w": np.full(4, value, ml_dtypes.float4_e2m1fn)})
    assert (caught.value.code, caught.value.details["tensor"]) == ("unsupported_tensor", "w")


class FrozenDict:
    """Pickles as Python 3.15's `frozendict` does: NEWOBJ, with one dict as the argument."""

    __module__, __qualname__, __slots__ = "builtins", "frozendict", ("items",)

    def __new__(cls, items):
        instance = super().__new__(cls)
        instance.items = items
        return instance

    def __reduce_ex__(self, protocol):
        return copyreg.__newobj__, (FrozenDict, self.items)


@pytest.mark.parametrize("protocol", [2, 5])
def test_frozendict_is_a_mapping(protocol, monkeypatch):
    monkeypatch.setattr("builtins.frozendict", FrozenDict, raising=False)

    def make_checkpoint(value):
        return {"state_dict": FrozenDict(make_layer(value)), "hyper_parameters": FrozenDict({"depth": 2})}

    output = average_generated(make_checkpoint, pickle_protocol=protocol)
    assert output["hyper_parameters"].items == {"depth": 2}
    assert output["state_dict"].items["fc.bias"].tolist() == [1.5, 1.5]
    assert list(average(["1.pt", "2.pt"])) == ["fc.weight", "fc.bias"]


def test_constant_array_loads_with_weights_only():
    average_generated(lambda value: {"model": make_layer(value), "class_weights": np.linspace(0, 1, 99)})
    arrays = [np.ndarray, np.dtype, type(np.dtype("f8")), np.ones(1).__reduce__()[0]]
    with torch.serialization.safe_globals(arrays):
        assert np.array_equal(torch.load("mean.pt")["class_weights"], np.linspace(0, 1, 99))


def test_object_and_masked_arrays_are_copied():
    arrays = {
        "names": np.array(["a", "b"]),
        "mixed": np.array([1, None]),
        "masked": np.ma.array([1.0], mask=[1]),
    }
    output = average_generated(lambda value: {"model": make_layer(value), **arrays})
    assert [output[name].tolist() for name in arrays] == [["a", "b"], [1, None], [None]]


def test_subclass_saved_by_rebuild_from_type_is_averaged():
    def make_checkpoint(value):
        rebuild, arguments = torch.full((2,), float(value)).__reduce_ex__(2)
        return make_layer(value) | {
            "head.weight": StoredCall(
                torch._tensor._rebuild_from_type, (rebuild, torch.Tensor, arguments, {})
            )
        }

    assert average_generated(make_checkpoint)["head.weight"].tolist() == [1.5, 1.5]


@pytest.mark.parametrize(
    "wrap, unwrap",
    [
        (lambda t: argparse.Namespace(weight=t, name="x"), lambda o: o.weight),
        (lambda t: Pair(t, 3), lambda o: o.weight),
        (lambda t: collections.deque([{"weight": t}]), lambda o: o[0]["weight"]),
        (lambda t: types.SimpleNamespace(inner=[Pair(t, 3)]), lambda o: o.inner[0].weight),
    ],
)
def test_tensors_inside_objects_are_averaged(wrap, unwrap):
    output = average_generated(
        lambda value: {"model": make_layer(value), "head": wrap(torch.full((2, 2), float(value)))}
    )
    assert type(output["head"]) is type(wrap(None)) and (unwrap(output["head"]) == 1.5).all()


def test_unregistered_parameters_are_averaged_and_constants_are_copied():
    def make_checkpoint(value):
        module = torch.nn.Linear(2, 2)
        module.extra, module.grid = [torch.nn.Linear(2, 2)], torch.full((2,), float(value))
        module.log_scale = torch.full((2,), float(value), requires_grad=True)
        torch.nn.init.constant_(module.extra[0].weight, value)
        return module

    output = average_generated(make_checkpoint)
    assert (output.extra[0].weight == 1.5).all() and (output.grid == 2).all()
    assert output.log_scale.tolist() == [1.5, 1.5]
    assert plan(["1.pt", "2.pt"], output="whole.pt").copied == ["grid"]
    assert plan(["1.pt", "2.pt"], output="flat.safetensors").dropped == ["grid"]


def test_dynamically_quantized_lstm_is_rejected():
    def make_checkpoint(seed):
        model = torch.nn.Sequential(torch.nn.LSTM(3, 3), torch.nn.LayerNorm(3))
        return torch.ao.quantization.quantize_dynamic(model, {torch.nn.LSTM}).state_dict()

    with pytest.raises(AveragerError):
        average_generated(make_checkpoint)


def test_python2_file_loads_with_weights_only():
    class Python2Pickler(pickle._Pickler):
        def save_string(self, text):
            self.write(pickle.SHORT_BINSTRING + bytes([len(text)]) + text.encode())

        dispatch = pickle._Pickler.dispatch | {str: save_string}

    module = types.SimpleNamespace(__name__="python2", Pickler=Python2Pickler, dump=pickle.dump)
    average_generated(make_layer, pickle_module=module, _use_new_zipfile_serialization=False)
    assert torch.load("mean.pt", weights_only=True)["fc.bias"].tolist() == [1.5, 1.5]


UNSAFE_OBJECTS = {
    "open": StoredCall(open, ("marker", "w")),
    "system": StoredCall(os.system, ("touch marker",)),
    "run": StoredCall(subprocess.run, (["touch", "marker"],)),
    "eval": StoredCall(eval, ("open('marker', 'w')",)),
    "function as argument": collections.defaultdict(functools.partial(os.mkdir, "marker")),
    "method": StoredCall(StoredCall(getattr, (pathlib.Path("marker"), "touch")), ()),
    "method as argument": collections.defaultdict(pathlib.Path("marker").touch),
    "print": StoredCall(print, ("hello",)),
    "private attribute": StoredCall(getattr, (Color, "__init__")),
}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("name", UNSAFE_OBJECTS)
def test_stored_call_is_rejected(name, protocol):
    torch.save({"state_dict": make_layer(1), "hook": UNSAFE_OBJECTS[name]}, "a.pt", pickle_protocol=protocol)
    with open("a.pdparams", "wb") as file:
        pickle.dump({"model": {"fc.weight": np.ones(2)}, "hook": UNSAFE_OBJECTS[name]}, file, protocol)
    for source in ("a.pt", "a.pdparams"):
        assert expect_error(
            OutputError, "stored_call", average, [source], output=f"mean-{source}"
        ).suggestions
        average([source], output=f"bare-{source}", keep="weights")
    assert torch.load("bare-a.pt", weights_only=False).keys() == make_layer(1).keys()
    assert not os.path.exists("marker")


@pytest.mark.parametrize("protocol", [2, 4])
def test_standard_library_data_is_preserved(protocol):
    data = {
        "when": datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC),
        "where": pathlib.Path("a/b"),
        "colour": Color.RED,
        "counts": collections.defaultdict(list, a=[1]),
        "better": (operator.lt, max, range(3), slice(2), frozenset([1]), 1j),
        "args": argparse.Namespace(a=1, kind=typing.Optional[int]),  # noqa: UP045
        "annotations": (list[int], int | None),
    }
    others = {"buffer": io.BytesIO(b"x"), "factory": functools.partial(torch.optim.SGD, lr=1)}
    output = average_generated(
        lambda value: {"model": make_layer(value), "cfg": data | others}, pickle_protocol=protocol
    )["cfg"]
    assert {name: output[name] for name in data} == data
    assert output["buffer"].getvalue() == b"x" and output["factory"].func is torch.optim.SGD


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("seed", [0, 1, 5])
def test_long_lists_round_trip(protocol, seed):
    rng, shared = random.Random(seed), (0.9, 0.99)
    length = rng.choice([MIN_PACKED_LENGTH - 1, MIN_PACKED_LENGTH + 1001, 3 * MIN_PACKED_LENGTH + 7])
    rows = [
        {"it": n, f"phase{n // 1500}": np.float64(n), "betas": shared, "at": [str(n)]} for n in range(length)
    ]
    extras = {"history": rows, "again": rows, "losses": [n / 7 for n in range(length)]}
    if seed % 2:
        extras["row"] = rows[-2]
    output = average_generated(
        lambda value: {"model": make_layer(value), "cfg": extras}, pickle_protocol=protocol
    )["cfg"]
    assert output == extras and output["again"] is output["history"]


def test_long_list_preserves_tensors_and_cycles():
    def make_checkpoint(value):
        parent = {}
        parent["children"] = [{"parent": parent} for _ in range(2 * MIN_PACKED_LENGTH)]
        return {
            "model": make_layer(value),
            "cfg": parent,
            "late": [*range(2 * MIN_PACKED_LENGTH), torch.full((2,), float(value))],
        }

    output = average_generated(make_checkpoint)
    assert output["cfg"]["children"][-1]["parent"] is output["cfg"]
    assert output["late"][-1].tolist() == [1.5, 1.5] and output["late"][:-1] == list(
        range(2 * MIN_PACKED_LENGTH)
    )


def test_legacy_file_with_long_storage_list_is_averaged():
    def make_checkpoint(value):
        return {f"{n}.weight": torch.full((1,), float(value + n)) for n in range(MIN_PACKED_LENGTH + 1)}

    output = average_generated(make_checkpoint, _use_new_zipfile_serialization=False)
    assert [tensor.item() for tensor in output.values()] == [1.5 + n for n in range(MIN_PACKED_LENGTH + 1)]


def test_long_history_takes_less_than_twice_its_file_size():
    torch.save({"model": make_layer(1), "history": [{"it": n, "loss": n / 7} for n in range(10_000)]}, "a.pt")
    tracemalloc.start()
    tree = registry.load_document(Place("a.pt")).tree
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert isinstance(tree["history"], LongList) and retained_bytes < 2 * os.path.getsize("a.pt")
