"""The pickle and zip parsers and writers, against the real loaders, old files and corrupt input."""

import argparse
import collections
import datetime
import enum
import fractions
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from averager import average
from tests import fuzz, fuzz_sharded
from tests.frameworks import make_layer, paddle

SAMPLES = sorted(fuzz.DATA.glob("samples/[tp]*/*"))


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_files_of_old_and_new_releases_are_averaged(path):
    suffix = ".pt" if path.suffix == ".legacy" else path.suffix
    result = average([path, path], weights=[1, 2], output=f"mean{suffix}")
    assert result["0.weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    output = (
        paddle.load(result.output) if suffix == ".pdparams" else torch.load(result.output, weights_only=False)
    )
    output = output.state_dict() if hasattr(output, "state_dict") else output.get("model", output)
    assert output["0.weight"].tolist() == [[0, 1, 2], [3, 4, 5]] and len(output) == len(result)


@pytest.mark.parametrize("target", [*fuzz.TARGETS, *fuzz_sharded.TARGETS])
def test_corrupt_input_gives_a_result_or_an_averager_error(target):
    harness, count = (fuzz, 120) if target in fuzz.TARGETS else (fuzz_sharded, 80)
    seeds = harness.load_seeds(target)
    inputs = [seeds[0], *fuzz.mutate_seeds(seeds, count, target)]
    assert {harness.try_input(target, data) for data in inputs} == {True, False}


@pytest.mark.parametrize("attribute", ["_non_persistent_buffers_set", "_modules", "_buffers", "extra"])
@pytest.mark.parametrize("value", [True, "text", range(2), [[]]], ids=repr)
def test_module_with_unexpected_attributes_is_averaged(attribute, value):
    module = torch.nn.Linear(2, 2)
    module.__dict__[attribute] = value
    torch.save(module, "a.pt")
    assert average(["a.pt"], output="mean.pt")["bias"].tolist() == module._parameters["bias"].tolist()


class Color(enum.Enum):
    RED = 1


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return f"Slotted({self.value!r})"


Pair = collections.namedtuple("Pair", "left right")


def generate_value(rng, shared_values, depth=0):
    leaves = [
        *(
            None,
            True,
            -0.0,
            float("inf"),
            (),
            Color.RED,
            Path("a/b"),
            2j,
            range(3),
            Slotted,
            {1, 2},
            frozenset([3]),
        ),
        rng.getrandbits(rng.choice([7, 8, 16, 31, 32, 64, 3000])) * rng.choice([1, -1]),
        "aé\n\ud800😀" * rng.choice([0, 1, 40, 9000]),
        rng.randbytes(rng.choice([0, 1, 255, 256, 70_000])),
        bytearray(rng.randbytes(rng.choice([0, 3, 300]))),
        datetime.timedelta(seconds=rng.random()),
        fractions.Fraction(1, 3),
        np.float32(rng.random()),
        np.array(["x", "yz"]),
        np.arange(rng.choice([0, 3, 200]), dtype=rng.choice(["f8", "u2", "u4", "i1"])),
    ]
    if depth > 3 or rng.random() < 0.3:
        return rng.choice(leaves + shared_values[-3:])
    items = [generate_value(rng, shared_values, depth + 1) for _ in range(rng.randint(1, 4))]
    named = {f"k{index}": item for index, item in enumerate(items)}
    containers = [
        items,
        tuple(items),
        named,
        {(1, "a"): items},
        collections.OrderedDict(named),
        collections.deque(items),
    ]
    containers += [
        collections.defaultdict(list, named),
        argparse.Namespace(**named),
        Slotted(items),
        Pair(items, 1),
    ]
    shared_values.append(rng.choice(containers))
    return shared_values[-1]


@pytest.mark.parametrize("file_format", ["zip", "legacy", "paddle"])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_generated_values_round_trip(file_format, protocol):
    for seed in range(10):
        shared = []
        shared.append(shared)
        contents = {"config": [generate_value(random.Random(seed), []), shared, shared]}
        if file_format == "paddle":
            Path("a").write_bytes(pickle.dumps(contents | {"model": {"fc.weight": np.ones(2)}}, protocol))
        else:
            torch.save(
                contents | {"model": make_layer(1)},
                "a",
                pickle_protocol=protocol,
                _use_new_zipfile_serialization=file_format == "zip",
            )
        average(["a"], output="mean", overwrite=True)
        expected, output = (
            (
                pickle.loads(Path(name).read_bytes())
                if file_format == "paddle"
                else torch.load(name, weights_only=False)
            )["config"]
            for name in ("a", "mean")
        )
        assert repr(output) == repr(expected), seed
        assert output[1] is output[2] is output[1][0]
