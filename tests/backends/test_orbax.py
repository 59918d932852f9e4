"""Orbax checkpoints, saved and restored by Orbax itself."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import tensorstore

from averager import FormatError, SelectionError, average, plan
from averager.backends.orbax import zarr
from averager.backends.orbax.stores import DirectoryStore, OcdbtStore
from averager.storage.places import Place
from tests.backends.checks import assert_config_mismatch
from tests.errors import raises
from tests.helpers import get_used_paths, make_arrays, run_command, run_python, save_arrays
from tests.servers import serving


class Adam(NamedTuple):
    count: jax.Array
    mu: dict
    nu: dict


def make_state(step, dtype=jnp.float32):
    ramp = jnp.arange(96, dtype=dtype).reshape(8, 12)
    params = {
        "Dense_0": {"kernel": ramp + step, "bias": jnp.full(12, step, dtype)},
        "mlp/~/gain": ramp[0, 1] * step,
    }
    moments = jax.tree.map(lambda array: array * 0 + step, params)
    return {
        "step": step,
        "params": params,
        "batch_stats": {"mean": np.full(3, step, np.float32)},
        "opt_state": (Adam(jnp.int32(step), moments, moments), None, {}),
        "key": jax.random.key(step),
    }


def make_expected_state(dtype=jnp.float32):
    middle = make_state(4, dtype)
    return make_state(6, dtype) | {"params": middle["params"], "batch_stats": middle["batch_stats"]}


def assert_same(actual, expected):
    def assert_leaf_equal(a, b):
        if jax.dtypes.issubdtype(getattr(b, "dtype", np.int64), jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)

    jax.tree.map(assert_leaf_equal, actual, expected)


def save_run(states, losses=None):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["val_loss"], best_mode="min")
    with ocp.CheckpointManager(os.path.abspath("run"), options=options if losses else None) as manager:
        for step, state in states.items():
            arguments = state if isinstance(state, ocp.args.Composite) else ocp.args.StandardSave(state)
            manager.save(step, args=arguments, metrics=losses and {"val_loss": losses[step]})


def restore_output(arguments):
    with ocp.CheckpointManager(os.path.abspath("out")) as manager:
        return manager.restore(manager.latest_step(), args=arguments)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_saved_state_is_restored_with_mean_weights(dtype):
    save_run({step: make_state(step, dtype) for step in (2, 4, 6, 8)}, {2: 0.3, 4: 0.1, 6: 0.2, 8: 0.9})
    result = average("run", best=3, output="out/7")
    assert get_used_paths(result) == ["2", "4", "6"] and not os.path.exists("out/7/metrics")
    assert_same(restore_output(ocp.args.StandardRestore(make_state(0, dtype))), make_expected_state(dtype))
    assert_same(result["Dense_0.kernel"], make_state(4, dtype)["params"]["Dense_0"]["kernel"])
    assert not any("mu" in name for name in result)


@pytest.mark.parametrize("use_zarr3", [False, True])
@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_every_storage_layout_is_averaged(use_ocdbt, use_zarr3):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x", "y"))
    values = np.random.default_rng(0).integers(-99, 99, (64, 48)).astype(np.float32)

    def make_tree(step):
        params = {
            "sharded": jax.device_put(values + step, sharding),
            "cut": values * step,
            "zeros": values * 0,
        }
        return {"params": params, "name": f"step {step}"}

    checkpointer = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    settings = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=1000), make_tree(0))
    for step in (2, 4, 6):
        arguments = ocp.args.PyTreeSave(make_tree(step), save_args=settings)
        ocp.Checkpointer(checkpointer).save(os.path.abspath(f"run/step_{step}"), args=arguments)
    average("run", last=3, output="mean")
    actual = ocp.PyTreeCheckpointer().restore(os.path.abspath("mean"))
    assert_same(actual, make_tree(4) | {"name": "step 6"})
    assert actual["params"]["sharded"].sharding.spec == sharding.spec


@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
def test_any_box_is_read_from_ragged_and_absent_chunks(driver):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(11, 7, 5)).astype(np.float32)
    values[:4] = 0
    metadata = {"compressor": {"id": "zstd"}, "dtype": "<f4", "fill_value": 0} if driver == "zarr" else {}
    spec = {"driver": driver, "kvstore": f"file://{Path('item/w').absolute()}/", "metadata": metadata}
    layout = tensorstore.ChunkLayout(chunk_shape=[4, 3, 5])
    options = {"dtype": values.dtype, "shape": values.shape, "chunk_layout": layout}
    tensorstore.open(spec, create=True, **options).result()[...] = values
    tensor, _ = zarr.read_array(DirectoryStore(Place.from_path("item")), "w", stores_all_chunks=False)
    for _ in range(50):
        box = tuple(slice(*sorted(rng.integers(0, n + 1, 2).tolist())) for n in values.shape)
        assert np.array_equal(tensor.read_array(box), values[box])
    with raises(FormatError, "incomplete_checkpoint"):
        zarr.read_array(DirectoryStore(Place.from_path("item")), "w", stores_all_chunks=True)


def test_loader_line_restores_output():
    save_run({step: make_state(step) for step in (2, 4, 6)})
    line = run_command("run", "--last", 3, "-o", "mean").stdout.splitlines()[-1]
    actual = eval(line, {"orbax": sys.modules["orbax"], "os": os, "state": make_state(0)})
    assert_same(actual, make_expected_state())


def test_composite_items_are_restored():
    def make_items(state, arrays, json_item):
        parts = {"model": state["params"], "optimizer": {"opt_state": state["opt_state"]}}
        return ocp.args.Composite(**{name: arrays(part) for name, part in parts.items()}, data=json_item)

    save = ocp.args.StandardSave
    save_run({n: make_items(make_state(n), save, ocp.args.JsonSave({"seen": n})) for n in (2, 4, 6)})
    average("run", last=3, output="out/6")
    actual = restore_output(make_items(make_state(0), ocp.args.StandardRestore, ocp.args.JsonRestore()))
    assert_same(actual["model"], make_state(4)["params"])
    assert_same(actual["optimizer"]["opt_state"], make_state(6)["opt_state"])
    assert actual["data"] == {"seen": 6}


def test_optimizer_is_recognised_by_contents():
    def make_tree(step):
        w = np.full(2, step, np.float32)
        return {
            "opt_layers": [{"kernel": w}],
            "second": (Adam(jnp.int32(step), w, w),),
            "opt": [{"trace": w}],
        }

    save_run({step: make_tree(step) for step in (2, 4, 6)})
    average("run", last=3, output="out/1")
    expected = make_tree(6) | {"opt_layers": make_tree(4)["opt_layers"]}
    assert_same(restore_output(ocp.args.StandardRestore(make_tree(0))), expected)


def test_keep_weights_conversion_and_like():
    save_run({step: make_state(step) for step in (2, 4, 6)})
    result = average("run", last=3, output="out/1", keep="weights", key="default/params")
    assert "default/opt_state" in result.plan.dropped
    expected = {"params": make_state(4)["params"]}
    assert_same(restore_output(ocp.args.StandardRestore(expected)), expected)
    average("run", last=3, output="mean.safetensors", key="default/params")
    average(["mean.safetensors"], like="run/6", output="out/2")
    assert_same(restore_output(ocp.args.StandardRestore(make_state(0))), make_state(6) | expected)


def test_ema_selection_keeps_whole_state():
    def make_tree(step, ema):
        return make_state(step) | {"ema_params": make_state(ema)["params"]}

    save_run({step: make_tree(step, 10 * step) for step in (2, 4, 6)})
    average("run", last=3, output="out/1", ema=True)
    assert_same(
        restore_output(ocp.args.StandardRestore(make_tree(0, 0)))["ema_params"], make_state(40)["params"]
    )


def test_urls_and_archives_are_read():
    save_run({step: make_state(step) for step in (2, 4, 6)})
    with serving("run") as server:
        average(f"{server.url}/", last=3, output="out/1")
    assert_same(restore_output(ocp.args.StandardRestore(make_state(0))), make_expected_state())
    archives = [shutil.make_archive(f"step{step}", "zip", f"run/{step}") for step in (2, 6)]
    assert average(archives)["Dense_0.bias"][0] == 4


def test_deep_ocdbt_index_matches_tensorstore():
    context = tensorstore.Context()

    def open_database(path):
        config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 20}
        spec = {"driver": "ocdbt", "base": f"file://{Path(path).absolute()}/", "config": config}
        return tensorstore.KvStore.open(spec, context=context).result()

    values = {f"params.layer_{n}.kernel/0.{n % 7}": bytes([n]) * (n % 50) for n in range(200)}
    with tensorstore.Transaction() as transaction:
        inner = open_database("item/ocdbt.process_0").with_transaction(transaction)
        for key, value in values.items():
            inner[key] = value
    with tensorstore.Transaction(atomic=True) as transaction:  # as Orbax merges its processes' databases
        merged = open_database("item").with_transaction(transaction)
        open_database("item/ocdbt.process_0").experimental_copy_range_to(merged).result()
    for path in ("item/ocdbt.process_0", "item"):
        store = OcdbtStore(Place.from_path(path))
        assert {key: store.get_value(key).read() for key in values} == values


def test_corrupt_checkpoint_raises_and_unfinished_is_skipped():
    values = np.random.default_rng(0).normal(size=(100, 100)).astype(np.float32)
    save_run({step: {"params": {"w": values + step}} for step in (1, 2, 3)})
    os.rename("run/3", "run/3.orbax-checkpoint-tmp-1")
    assert get_used_paths(plan("run", last=2)) == ["1", "2"]
    data = max(Path("run/2").glob("**/d/*"), key=lambda path: path.stat().st_size)
    data.write_bytes(data.read_bytes()[:20_000])
    with raises(FormatError, "corrupt_file"):
        average(["run/1", "run/2"])
    data.unlink()
    with raises(FormatError, "incomplete_checkpoint"):
        average(["run/1", "run/2"])


def test_unsafe_tensor_name_raises():
    save_run({1: {"w": np.ones(2)}})
    path = Path("run/1/default/_METADATA")
    path.write_text(json.dumps(json.loads(path.read_text())).replace('"key": "w"', '"key": "../../w"'))
    with raises(FormatError, "corrupt_file"):
        average(["run/1"], output="out")


def test_large_chunk_is_streamed_without_importing_jax():
    values = np.tile(np.arange(1 << 16, dtype=np.float32), (1200, 1))  # 315 MB, which compresses to a few
    save_run({1: {"params": {"w": values}}})
    code = """import re, sys, averager
averager.average(["run/1", "run/1"], output="out/1", weights=[1, 3])
assert not {"jax", "orbax"} & sys.modules.keys()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""
    assert int(run_python(code)) < 200_000
    assert np.array_equal(np.memmap("out/1/default/params.w/0.0", np.float32)[::999], values.ravel()[::999])
    shutil.rmtree("out")


@pytest.mark.parametrize("module", ["tensorstore", "zstandard"])
def test_missing_extra_raises(module):
    save_run({1: {"w": np.ones(2)}})
    code = """import sys, averager
sys.modules[sys.argv[1]] = None
try:
    averager.plan(["run/1"])
except averager.AveragerError as error:
    print(error.code, error.details["extra"])"""
    assert run_python(code, module).split() == ["missing_dependency", "orbax"]


def make_optax_state(optimizer, step):
    params = {"Dense_0": {"kernel": jnp.full((4, 3), float(step)), "bias": jnp.full(3, float(step))}}
    return {"params": params, "tx": jax.tree.map(lambda array: array * 0 + step, optimizer.init(params))}


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.1, momentum=0.9),
        optax.adadelta(0.1),
        optax.adafactor(0.1),
        optax.rmsprop(0.1, centered=True),
        optax.amsgrad(0.1),
        optax.MultiSteps(optax.lion(0.1), 2),
        optax.inject_hyperparams(optax.adagrad)(0.1),
        optax.contrib.schedule_free_adamw(0.1),
        optax.chain(optax.adam(0.1), optax.ema(0.9)),
    ],
)
def test_optax_state_is_copied_under_any_name(optimizer):
    save_run({step: make_optax_state(optimizer, step) for step in (2, 6)})
    result = average("run", last=2, output="out/1")
    assert sorted(result) == ["Dense_0.bias", "Dense_0.kernel"]
    expected = make_optax_state(optimizer, 6) | {"params": make_optax_state(optimizer, 4)["params"]}
    assert_same(restore_output(ocp.args.StandardRestore(expected)), expected)


def test_ema_in_optax_chain_needs_key():
    save_run({step: make_optax_state(optax.chain(optax.sgd(0.1), optax.ema(0.9)), step) for step in (2, 6)})
    with pytest.raises(SelectionError):
        plan("run", last=2, ema=True)
    assert (average("run", last=2, key="default/tx/1/ema")["Dense_0.bias"] == 4).all()


def test_checkpoint_inside_model_directory_is_restored():
    for step in (2, 6):
        save_arrays(make_arrays(step), f"checkpoint-{step}/model.safetensors")
        with ocp.StandardCheckpointer() as saver:
            saver.save(os.path.abspath(f"checkpoint-{step}/critic"), make_optax_state(optax.adam(0.1), step))
    average(["checkpoint-2", "checkpoint-6"], output="out")
    expected = make_optax_state(optax.adam(0.1), 6) | {
        "params": make_optax_state(optax.adam(0.1), 4)["params"]
    }
    with ocp.StandardCheckpointer() as saver:
        assert_same(saver.restore(os.path.abspath("out/critic"), expected), expected)


def save_trees(make_tree):
    with ocp.StandardCheckpointer() as checkpointer:
        for step in (1, 3):
            checkpointer.save(os.path.abspath(f"run/{step}"), make_tree(np.full((3, 3), step, np.float32)))


@pytest.mark.parametrize(
    "make_module",
    [
        lambda array: {"gp": {"kernel": array, "hyperparams": {"lengthscale": array}}},
        lambda array: {"layers": [{"mu": {"value": array}}, {"v": array}]},
        lambda array: {"optim": {"kernel": array, "bias": array[0]}},
    ],
)
def test_module_with_optimizer_like_name_is_averaged(make_module):
    def make_tree(array):
        return {"encoder": {"kernel": array}} | make_module(array)

    save_trees(make_tree)
    average("run", output="mean")
    expected = make_tree(np.full((3, 3), 2, np.float32))
    assert_same(ocp.StandardCheckpointer().restore(os.path.abspath("mean"), expected), expected)


def test_user_files_in_array_item_are_averaged_or_copied():
    save_trees(lambda array: {"params": {"kernel": array}})
    for step in (1, 3):
        save_arrays(make_arrays(step), f"run/{step}/head.safetensors")
        Path(f"run/{step}/notes.txt").write_text(f"step {step}")
    average(["run/1", "run/3"], output="mean")
    assert (safetensors.numpy.load_file("mean/head.safetensors")["fc.bias"] == 2).all()
    assert Path("mean/notes.txt").read_text() == "step 3"


def train_keras_model(directory, activation="relu"):
    """Return the kernel after each epoch. Keras stores the model's config in an item of one string."""
    import keras

    model, kernels = keras.Sequential([keras.Input([4]), keras.layers.Dense(3, activation)]), []
    model.compile("adam", "mse")
    callbacks = [
        keras.callbacks.OrbaxCheckpoint(os.path.abspath(directory), max_to_keep=2, save_on_background=False),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: kernels.append(model.get_weights()[0])),
    ]
    model.fit(np.eye(4), np.ones((4, 3)), epochs=2, callbacks=callbacks, verbose=0)
    return kernels


def test_keras_config_item_is_copied_and_compared():
    import keras

    kernels = train_keras_model("run")
    average("run", last=2, output="out/0")
    actual = keras.saving.load_model(os.path.abspath("out")).get_weights()[0]
    np.testing.assert_array_equal(actual, np.mean(np.float64(kernels), 0).astype(np.float32))
    train_keras_model("other", "tanh")
    assert_config_mismatch(["run/1", "other/1"], "layers.1.config.activation")


def test_corrupt_shard_index_raises():
    spec = {"driver": "zarr3", "kvstore": f"file://{Path('item/w').absolute()}/"}
    layout = tensorstore.ChunkLayout(write_chunk_shape=[4], read_chunk_shape=[2])
    tensorstore.open(spec, create=True, dtype=np.float32, shape=[4], chunk_layout=layout).result()[...] = 1
    content = Path("item/w/c/0").read_bytes()
    swapped_ranges = content[:-36] + content[-20:-4] + content[-36:-20] + content[-4:]
    Path("item/w/c/0").write_bytes(swapped_ranges)
    with pytest.raises(ValueError):
        zarr.read_array(DirectoryStore(Place.from_path("item")), "w", stores_all_chunks=True)
