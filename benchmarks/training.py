"""Calls inside a training process, on a state dict of the size of ResNet-50."""

import functools
import itertools
import os

import torch

import averager
from averager.backends import torch as torch_helpers
from benchmarks import inputs
from benchmarks.baselines import run_tuned_loop
from benchmarks.measure import compare_overhead, compare_speedup, run_interleaved, time_call

CHECKPOINT_COUNT = 10


def generate_resnets(dtype=torch.float32, count=CHECKPOINT_COUNT):
    return list(inputs.generate_state_dicts(inputs.build_resnet50_shapes(), dtype, count))


def to_module(state):
    module = torch.nn.Module()
    for index, tensor in enumerate(state.values()):
        module.register_parameter(f"p{index}", torch.nn.Parameter(tensor.clone(), tensor.is_floating_point()))
    return module


def save_and_sync(state, path):
    with open(path, "wb") as stream:
        torch.save(state, stream)
        stream.flush()
        os.fsync(stream.fileno())


def time_against(baseline_name, function, baseline, rounds, before=lambda: None):
    return run_interleaved(
        {"averager": time_call(function), baseline_name: time_call(baseline)}, rounds, before
    )


def measure_keeper(name):
    states, steps = generate_resnets(), itertools.count()
    keeper = averager.Keeper("store", mode="max", best=CHECKPOINT_COUNT)

    def add_snapshot():
        step = next(steps)
        keeper.add(states[step % CHECKPOINT_COUNT], step=step, score=step)

    def rewrite_file():
        save_and_sync(torch.load("slots.pt") | {0: states[0]}, "slots.pt")

    for _ in range(CHECKPOINT_COUNT):
        add_snapshot()
    save_and_sync(dict(enumerate(states)), "slots.pt")
    costs = time_against(
        "synced torch.save", add_snapshot, lambda: save_and_sync(states[0], "one.pt"), 15, os.sync
    )
    yield compare_overhead(name, "synced torch.save", costs, 1.2)
    costs = time_against("rewriting one file", add_snapshot, rewrite_file, 5, os.sync)
    yield compare_speedup(name, "rewriting one file", costs, 10)


def compare_with_stacking(name, framework, helpers, states, target=None):
    def average_by_stacking():
        return {
            key: framework.stack([state[key] for state in states]).mean(0)
            if tensor.is_floating_point()
            else tensor
            for key, tensor in states[-1].items()
        }

    costs = time_against(
        "stack and mean", lambda: helpers.average_state_dict(states), average_by_stacking, 11
    )
    return compare_speedup(name, "stack and mean", costs, target)


def measure_torch_state_dicts(name):
    for dtype in ("float32", "bfloat16"):
        states = generate_resnets(getattr(torch, dtype))
        yield compare_with_stacking(f"{name}, {dtype}", torch, torch_helpers, states, 2)


def measure_paddle_state_dicts(name):
    import paddle

    from averager.backends import paddle as paddle_helpers

    yield compare_with_stacking(name, paddle, paddle_helpers, list(map(inputs.to_paddle, generate_resnets())))


def measure_host_updates(name):
    swa = torch.optim.swa_utils
    for dtype, (case, decay) in itertools.product(("float32", "bfloat16"), (("SWA", None), ("EMA", 0.999))):
        models = [to_module(state) for state in generate_resnets(getattr(torch, dtype), count=2)]
        running = averager.RunningAverage(decay=decay)
        baseline = swa.AveragedModel(models[0], multi_avg_fn=decay and swa.get_ema_multi_avg_fn(decay))
        for model in models:  # every tensor has changed, as in training, so none is stored as a constant
            running.update(model)
            baseline.update_parameters(model)
        updates = [
            functools.partial(update, models[0]) for update in (running.update, baseline.update_parameters)
        ]
        costs = time_against("AveragedModel", *updates, 31)
        yield compare_overhead(f"{name}, {case}, {dtype}", "AveragedModel", costs, 2.5)


def measure_loading(name):
    states = generate_resnets()
    model, weights = to_module(states[0]), [1 / CHECKPOINT_COUNT] * CHECKPOINT_COUNT
    files = [
        inputs.save_checkpoint(to_module(state).state_dict(), f"{n}.pt") for n, state in enumerate(states)
    ]
    costs = time_against(
        "tuned loop",
        lambda: torch_helpers.load_average(model, files),
        lambda: model.load_state_dict(run_tuned_loop(files, weights)),
        11,
    )
    yield compare_speedup(name, "tuned loop", costs)


ROWS = {
    "Keeper.add": measure_keeper,
    "average_state_dict": measure_torch_state_dicts,
    "average_state_dict, Paddle float32": measure_paddle_state_dicts,
    "load_average": measure_loading,
    "RunningAverage.update": measure_host_updates,
}
