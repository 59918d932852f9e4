"""Expected results, computed with torch and table lookups. This shares no code with the library."""

import torch

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def round_once(values, dtype):
    """Round float64 to the nearest value of `dtype`, ties to even. torch's own cast rounds twice."""
    if dtype.itemsize > 2:
        return values.to(dtype)
    codes = torch.arange(1 << 8 * dtype.itemsize - 1).to(BITS[dtype.itemsize])
    table = codes.view(dtype).double()
    table = table[table.isfinite()]  # the non-negative values, in the order of their codes
    magnitudes = values.abs().contiguous()
    upper = torch.searchsorted(table, magnitudes).clamp(1, len(table) - 1)
    midpoints = (table[upper - 1] + table[upper]) / 2
    nearest = torch.where(
        (magnitudes > midpoints) | ((magnitudes == midpoints) & (upper % 2 == 0)), upper, upper - 1
    )
    return table[nearest].copysign(values).to(dtype)


def compute_mean(tensors, weights=None, dtype=None):
    if not tensors[-1].is_floating_point():
        return tensors[-1]
    weights = weights or [1] * len(tensors)
    max_weight = max(map(abs, weights))
    values64 = [tensor.detach().double() for tensor in tensors]
    total, weight_sum = values64[0] * (weights[0] / max_weight), weights[0] / max_weight
    for tensor, weight in zip(values64[1:], weights[1:], strict=True):
        total, weight_sum = total + tensor * (weight / max_weight), weight_sum + weight / max_weight
    equal = torch.stack([x.view(torch.int64) == values64[0].view(torch.int64) for x in values64]).all(0)
    return round_once(torch.where(equal, values64[0], total / weight_sum), dtype or tensors[-1].dtype)


def compute_mean_state(states, weights=None):
    return {name: compute_mean([state[name] for state in states], weights) for name in states[-1]}


def assert_identical(actual, expected):
    """Assert the same names, dtypes, shapes and bits."""
    if isinstance(expected, torch.Tensor):
        actual, expected = {"": actual}, {"": expected}
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        a, b = (
            t.detach().flatten().clone(memory_format=torch.contiguous_format) for t in (actual[name], tensor)
        )
        assert torch.equal(a.view(torch.uint8), b.view(torch.uint8)), name
