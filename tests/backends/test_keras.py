"""Keras' files, saved and loaded by Keras itself."""

import itertools
import os
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import safetensors.numpy

from averager import FormatError, NumericError, OptionError, OutputError, average, plan
from tests.backends.checks import assert_config_mismatch
from tests.errors import expect_error, raises
from tests.helpers import get_used_paths, run_python
from tests.servers import serving

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)


def make_network(activation="relu", optimizer="adam", dtype=None):
    layers = keras.layers
    inner = keras.Sequential([layers.Dense(8, activation, dtype=dtype), layers.Dropout(0.1, seed=1)])
    model = keras.Sequential([keras.Input([4]), inner, layers.BatchNormalization(), layers.Dense(2)])
    model.compile(optimizer, "mse", metrics=["mae"])
    model.optimizer.build(model.trainable_variables)
    return model


def save_epochs(model, suffix, save="save", count=3, **options):
    """Return the paths, and the mean of the weights that they were saved with."""
    paths, history, rng = [], [], np.random.default_rng(1)
    for epoch in range(1, count + 1):
        model.set_weights([(w + rng.uniform(0, 0.1, w.shape)).astype(w.dtype) for w in model.get_weights()])
        for variable in model.optimizer.variables if hasattr(model, "optimizer") else ():
            variable.assign(np.full(variable.shape, epoch))
        history.append(model.get_weights())
        paths.append(f"epoch-{epoch}{suffix}")
        getattr(model, save)(paths[-1], **options)
    columns = zip(*history, strict=True)
    return paths, [np.mean(np.float64(column), 0).astype(column[0].dtype) for column in columns]


def assert_weights_equal(model, weights):
    for actual, expected in zip(model.get_weights(), weights, strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_whole_model_loads_as_mean(suffix, dtype):
    if (suffix, dtype) == (".h5", "bfloat16"):
        dtype = "float16"  # the older format has no bfloat16
    paths, mean = save_epochs(make_network(dtype=dtype), suffix)
    result = average(paths, output=f"mean{suffix}")
    assert any("optimizer" in name for name in result.plan.dropped)
    assert os.path.getsize(f"mean{suffix}") < os.path.getsize(paths[0])
    model = keras.saving.load_model(f"mean{suffix}", compile=suffix == ".keras")
    assert_weights_equal(model, mean)
    assert model(X).shape == (16, 2)


def test_average_of_real_run_resumes_training():
    model = make_network()
    model.fit(
        X, X[:, :2], epochs=4, verbose=0, callbacks=[keras.callbacks.ModelCheckpoint("run/{epoch}.keras")]
    )
    assert get_used_paths(average("run", last=2, output="run/mean.keras", record=False)) == [
        "3.keras",
        "4.keras",
    ]
    assert get_used_paths(plan("run", last=2)) == ["3.keras", "4.keras"]
    assert zipfile.ZipFile("run/mean.keras").testzip() is None
    losses = keras.saving.load_model("run/mean.keras").fit(X, X[:, :2], verbose=0).history["loss"]
    assert np.isfinite(losses).all()


@pytest.mark.parametrize("optimizer", ["adam", keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())])
def test_keep_all_copies_newest_optimizer(optimizer):
    model = make_network(optimizer=optimizer)
    paths, mean = save_epochs(model, ".weights.h5", "save_weights")
    assert not any("optimizer" in name for name in average(paths))
    average(paths, output="all.weights.h5", keep="all")
    for variable in model.optimizer.variables:
        variable.assign(np.zeros(variable.shape))
    model.load_weights("all.weights.h5")
    assert_weights_equal(model, mean)
    assert all((np.array(variable) == 3).all() for variable in model.optimizer.variables)


class Pair(keras.Model):
    """A module that is called an optimizer, and an optimizer that is not."""

    def __init__(self):
        super().__init__()
        self.gain = self.add_weight((2,), "ones")
        self.inner_optimizer = keras.layers.Dense(2)
        self.inner_optimizer.build((None, 4))
        self.second = keras.optimizers.Adam()
        self.second.build(self.inner_optimizer.trainable_variables)
        self.built = True


def test_optimizer_is_recognised_by_contents():
    paths, mean = save_epochs(Pair(), ".weights.h5", "save_weights")
    assert set(average(paths)) == {"vars/0", "inner_optimizer/vars/0", "inner_optimizer/vars/1"}
    average(paths, output="mean.weights.h5")
    (model := Pair()).load_weights("mean.weights.h5")
    assert_weights_equal(model, mean)


def test_conversions_load_or_raise():
    paths, mean = save_epochs(make_network(), ".keras")
    average(paths, output="a.weights.h5")
    average(paths, output="b.safetensors")
    average("b.safetensors", output="c.weights.h5")
    for path in ("a.weights.h5", "c.weights.h5"):
        (model := make_network()).load_weights(path)
        assert_weights_equal(model, mean)
    safetensors.numpy.save_file({"fc.weight": X}, "other.safetensors")
    for source, output in [
        ("a.weights.h5", "d.keras"),
        ("a.weights.h5", "d.h5"),
        ("other.safetensors", "d.weights.h5"),
    ]:
        with raises(OutputError, "template_required"):
            average(source, output=output)
    with pytest.raises(OptionError):
        average(paths, output="mean")
    expect_error(OutputError, "missing_member", average, paths, output="d.keras", keep="weights")
    average(["a.weights.h5"], output="e.keras", like=paths[0])
    assert_weights_equal(keras.saving.load_model("e.keras"), mean)


def test_shards_are_read_through_index():
    paths, mean = save_epochs(make_network(), ".weights.json", "save_weights", max_shard_size=150 / 2**30)
    average(paths, output="mean.weights.h5")
    (model := make_network()).load_weights("mean.weights.h5")
    assert_weights_equal(model, mean)
    with raises(FormatError, "single_shard"):
        plan(["epoch-1_00001.weights.h5"])
    assert get_used_paths(plan("*.weights.json", last=2)) == get_used_paths(plan(".", last=2)) == paths[1:]
    with pytest.raises(OptionError):
        average(paths, output="mean.weights.json")
    os.remove("epoch-2_00001.weights.h5")
    with raises(FormatError, "missing_shard", shard="epoch-2_00001.weights.h5"):
        average(paths)


def make_functional(activation="relu", scale=1.0, strides=1, factor=2.0, epsilon=1e-3, **training):
    layers, inputs = keras.layers, keras.Input([8, 2])
    regularizer = keras.regularizers.L2(training.get("decay", 0.1))
    convolution = layers.Conv1D(2, 3, strides, activation=activation, kernel_regularizer=regularizer)
    hidden = layers.LayerNormalization(epsilon=epsilon)(convolution(layers.Rescaling(scale)(inputs)) * factor)
    return keras.Model(inputs, layers.Dropout(training.get("dropout", 0.1))(hidden))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize(
    "change, key",
    [
        ({"activation": "tanh"}, "layers.2.config.activation"),
        ({"scale": 1 / 255}, "layers.1.config.scale"),
        ({"strides": 2}, "layers.2.config.strides"),
        ({"factor": 3.0}, "layers.3.inbound_nodes.0.args.1"),
        ({"epsilon": 0.1}, "layers.4.config.epsilon"),
    ],
)
def test_models_with_different_computation_raise(suffix, change, key):
    make_functional().save(f"a{suffix}")
    make_functional(**change).save(f"b{suffix}")
    assert_config_mismatch([f"a{suffix}", f"b{suffix}"], key)


def test_layer_names_and_training_settings_may_differ():
    make_functional().save("a.keras")
    make_functional(decay=0.5, dropout=0.3).save("b.keras")
    assert len(plan(["a.keras", "b.keras"]).used) == 2


def test_bfloat16_in_legacy_file_raises():
    paths, _ = save_epochs(make_network(), ".h5", count=2)
    expect_error(OutputError, "unsupported_dtype", average, paths, dtype="bfloat16", output="mean.h5")


def test_quantized_weights_raise():
    for name in "ab":
        model = keras.Sequential([keras.Input([4]), keras.layers.Dense(8)])
        model.quantize("int8")
        model.save(f"{name}.keras")
    with pytest.raises(NumericError):
        average(["a.keras", "b.keras"])


def test_urls_are_averaged_on_executor():
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    paths, mean = save_epochs(make_network(), ".keras")
    with serving(".") as server, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        average([f"{server.url}/{path}" for path in paths], output="mean.keras", executor=pool)
    assert_weights_equal(keras.saving.load_model("mean.keras"), mean)


def test_flipped_bit_in_large_archive_raises():
    keras.Sequential([keras.Input([600]), keras.layers.Dense(600)]).save("a.keras")
    data = bytearray(Path("a.keras").read_bytes())
    data[len(data) // 8 * 4] ^= 1
    Path("a.keras").write_bytes(data)
    with pytest.raises(FormatError):
        average("a.keras", allow_nonfinite=True)


@pytest.mark.parametrize(
    "add_object",
    [
        lambda group: group.update({"1": h5py.SoftLink("/vars/0")}),
        lambda group: group.update({"1": h5py.ExternalLink("other.h5", "/vars/0")}),
        lambda group: group.update({"1": group}),
        lambda group: group.create_dataset("1", data=X, compression="gzip"),
        lambda group: group.create_dataset("1", (4,), "f4", external=[("other.bin", 0, 16)]),
        lambda group: group.create_dataset("1", (1 << 40,), "f4"),
        lambda group: group.create_dataset("1", data=X, dtype=">f4"),
    ],
)
def test_unsupported_hdf5_object_raises(add_object):
    with h5py.File("a.weights.h5", "w") as root:
        root["vars/0"] = X
        add_object(root["vars"])
    with pytest.raises(FormatError):
        average("a.weights.h5")


def test_truncated_or_unrelated_file_raises():
    with h5py.File("data.h5", "w") as root:
        root["images"] = X
    with raises(FormatError, "unknown_format"):
        plan(["data.h5"])
    for suffix, save in [(".keras", "save"), (".weights.h5", "save_weights")]:
        (path,), _ = save_epochs(make_network(), suffix, save, count=1)
        content = Path(path).read_bytes()
        for size in range(9, len(content), len(content) // 7):
            Path(path).write_bytes(content[:size])
            with pytest.raises(FormatError) as caught:
                average(path)
            assert path in str(caught.value)


def test_every_dtype_and_shape_is_written():
    rng, dtypes = np.random.default_rng(0), ["f2", "f4", "f8", "i4", "u4", "?", "c8"]
    shapes = itertools.cycle([(), (0, 3), (5,), (70, 33), (2, 3, 4)])
    arrays = {
        f"layers/n{n}/vars/1": rng.uniform(0, 9, next(shapes)).astype(dtypes[n % 7]) for n in range(700)
    }
    average([arrays], output="many.weights.h5")
    with h5py.File("many.weights.h5") as root:
        for name, array in arrays.items():
            assert root[name].dtype == array.dtype and np.array_equal(root[name][()], array), name


def test_keras_is_not_imported_and_missing_extra_raises():
    paths, _ = save_epochs(make_network(), ".keras")
    code = """import sys, averager
sys.modules["h5py"] = None
try:
    averager.plan(sys.argv[1:])
except averager.AveragerError as error:
    print(error.code, error.details["extra"])
del sys.modules["h5py"]
averager.average(sys.argv[1:], output="mean.keras")
assert not {"keras", "jax", "torch"} & sys.modules.keys()"""
    assert run_python(code, *paths).split() == ["missing_dependency", "keras"]


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_output_without_keras_suffix_raises(suffix):
    paths, _ = save_epochs(make_network(), suffix, count=2)
    with pytest.raises(OptionError):
        average(paths, output="mean")


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_spectral_norm_vector_is_copied(suffix):
    model = keras.Sequential([keras.Input([4]), keras.layers.SpectralNormalization(keras.layers.Dense(3))])
    paths, mean = save_epochs(model, suffix)
    average(paths, output=f"mean{suffix}")
    is_vector = [weight.name == "vector_u" for weight in model.weights]
    expected = [new if u else old for u, new, old in zip(is_vector, model.get_weights(), mean, strict=True)]
    assert_weights_equal(keras.saving.load_model(f"mean{suffix}"), expected)


def add_heap_loop(data):
    """The first text in the heap of attributes becomes free space of no size, which HDF5 never gets past."""
    at = data.index(b"GCOL") + 16
    return data[:at] + bytes(16) + data[at + 16 :]


def add_huge_attribute(data):
    """An attribute's text, which is stored as a length and the heap's address, claims three gigabytes."""
    at = data.index(data.index(b"GCOL").to_bytes(8, "little")) - 4
    return data[:at] + (3 << 30).to_bytes(4, "little") + data[at + 4 :]


def add_invalid_utf8(data):
    return data.replace(b"sequential", b"seq\xffential")


@pytest.mark.parametrize("corrupt", [add_heap_loop, add_huge_attribute, add_invalid_utf8])
def test_file_that_crashes_hdf5_raises_and_next_is_read(corrupt):
    paths, _ = save_epochs(make_network(), ".weights.h5", "save_weights")
    Path("bad.weights.h5").write_bytes(corrupt(Path(paths[0]).read_bytes()))
    code = f"""import averager, pytest, resource
with pytest.raises(averager.FormatError) as caught:
    averager.plan(["bad.weights.h5"])
assert caught.value.code == "corrupt_file"
assert len(averager.plan({paths}).used) == 3
assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime < 10"""
    run_python(code, timeout=60)


def test_optimizer_is_recognised_by_slots():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = keras.layers.Dense(3)
            self.net.build((None, 4))
            self.a = keras.optimizers.Adam(name="gen")
            self.a.build(self.net.trainable_variables)
            self.built = True

    paths, mean = save_epochs(Pair(), ".weights.h5", "save_weights")
    result = average(paths, output="mean.weights.h5")
    assert result.plan.copied == ["a"] and not any(name.startswith("a/") for name in result)
    (model := Pair()).load_weights("mean.weights.h5")
    assert_weights_equal(model, mean)
