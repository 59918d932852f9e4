"""`RunningAverage(device="model")` against a hand-written loop and timm, on the CPU and on a GPU."""

import torch
import transformers

from averager import RunningAverage
from benchmarks.measure import Cost, Result, compare_speedup, run_interleaved, time_call

DECAY = 0.999
LOOP = "float32 _foreach_lerp_ loop"
CALLS_PER_ROUND = 20  # on a GPU, queued back to back as in a training loop


def build_resnet50(device):
    with torch.device(device):
        return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))


def build_llama(device):
    """1.1 billion parameters on a GPU, and 0.12 billion on the CPU."""
    width, layer_count = (2048, 22) if device == "cuda" else (768, 12)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layer_count,
        num_attention_heads=width // 64,
        num_key_value_heads=4,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


MODELS = {"ResNet-50, float32": build_resnet50, "Llama, bfloat16": build_llama}


def list_float_tensors(model):
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def create_loop(model, decays):
    """The loop lists its tensors once, and checks nothing."""
    tensors = list_float_tensors(model)
    states = [[tensor.to(torch.float32, copy=True) for tensor in tensors] for _ in decays]

    def update_states():
        values = [tensor.float() for tensor in tensors]
        for state, decay in zip(states, decays, strict=True):
            torch._foreach_lerp_(state, values, 1 - decay)

    return update_states


def create_update(model, decays):
    running = RunningAverage(decay=decays, device="model")
    running.update(model)
    return lambda: running.update(model)


def time_on_gpu(function):
    def run_round():
        for _ in range(CALLS_PER_ROUND):
            function()
        torch.cuda.synchronize()

    return lambda: Cost(time_call(run_round)().seconds / CALLS_PER_ROUND)


def measure_cpu(name):
    for case, build_model in MODELS.items():
        model = build_model("cpu")
        contenders = {"averager": create_update(model, [DECAY]), LOOP: create_loop(model, [DECAY])}
        costs = run_interleaved({key: time_call(function) for key, function in contenders.items()}, 21)
        yield compare_speedup(f"{name}, {case}", LOOP, costs, 1)


def measure_gpu(name):
    if not torch.cuda.is_available():
        return
    from timm.utils import ModelEmaV3

    for case, build_model in MODELS.items():
        model = build_model("cuda")
        is_large, timm_ema = build_model is build_llama, ModelEmaV3(model, DECAY)
        moved_bytes = sum(tensor.nbytes + 8 * tensor.numel() for tensor in list_float_tensors(model))
        source, target = torch.zeros(2, moved_bytes // 512 * 64, device="cuda")
        contenders = {
            "averager": create_update(model, [DECAY]),
            "copy of the same bytes": lambda source=source, target=target: target.copy_(source),
            LOOP: create_loop(model, [DECAY]),
            "timm ModelEmaV3": lambda ema=timm_ema, model=model: ema.update(model),
        }
        costs = run_interleaved({key: time_on_gpu(function) for key, function in contenders.items()}, 11)
        for baseline, target_ratio in zip(list(contenders)[1:], (0.8, 1.5, 2), strict=True):
            yield compare_speedup(f"{name}, {case}", baseline, costs, target_ratio if is_large else None)
        decays = [0.99, DECAY, 0.9999]
        contenders = {"averager": create_update(model, decays), LOOP: create_loop(model, decays)}
        costs = run_interleaved({key: time_on_gpu(function) for key, function in contenders.items()}, 11)
        yield compare_speedup(f"{name}, {case}, three decays", LOOP, costs)


def measure_state_memory(name):
    """The ratio is bytes for each trained parameter and decay, with half of the layers frozen."""
    model, running = build_llama("cpu"), RunningAverage(decay=[0.99, DECAY], device="model")
    model.model.layers[::2].requires_grad_(False)
    cost = time_call(lambda: running.update(model))()
    state_bytes = sum(t.nbytes for values in running.state_dict()["values"].values() for t in values.values())
    trained_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    yield Result(
        name, "bytes per trained parameter and decay", cost, None, state_bytes / trained_count / 2, at_most=4
    )


ROWS = {
    "RunningAverage on the model's CPU": measure_cpu,
    "RunningAverage on the model's GPU": measure_gpu,
    "RunningAverage state memory": measure_state_memory,
}
