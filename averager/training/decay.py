"""Decay schedules: the weight of each new sample in a running average."""

import math
import numbers
from contextlib import suppress
from dataclasses import dataclass

from averager.errors import OptionError

type Decay = float | str

UNIFORM = "uniform"
_POWER_PREFIX = "power:"
_MAX_SIGMA = 12**-0.5  # the relative standard deviation of the uniform mean


def parse_decay(value: object) -> Decay:
    """Return a float, "uniform", or "power:SIGMA" in its canonical spelling."""
    if isinstance(value, str):
        if value == UNIFORM:
            return UNIFORM
        with suppress(ValueError):
            sigma = float(value.removeprefix(_POWER_PREFIX))
            if value.startswith(_POWER_PREFIX) and 1e-9 < sigma <= _MAX_SIGMA:
                return f"{_POWER_PREFIX}{sigma}"
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < 1:
        return float(value)
    raise OptionError(
        f"Invalid `decay` {value!r:.100}: expected a number in [0, 1), 'uniform', 'power:SIGMA' with "
        f"0 < SIGMA <= {_MAX_SIGMA:.3f}, or a list of these.",
        code="invalid_option",
        option="decay",
    )


def _compute_power_exponent(sigma: float) -> float:
    """Solve sigma^2 = e / ((e + 1)^2 (e + 2)) for the root e >= 1, by bisection.

    This is the power-function EMA of Karras et al. (arXiv:2312.02696), with e = gamma + 1.
    """
    low, high = 1.0, 1 / sigma
    for _ in range(100):
        middle = (low + high) / 2
        if middle / ((middle + 1) ** 2 * (middle + 2)) > sigma**2:
            low = middle
        else:
            high = middle
    return low


@dataclass
class DecaySchedule:
    """One average's schedule. A sample is a call of `update` that reads the model."""

    decay: Decay
    warmup: bool
    update_every: int
    sample_count: int = 0

    def __post_init__(self) -> None:
        is_power = isinstance(self.decay, str) and self.decay != UNIFORM
        sigma = float(str(self.decay).removeprefix(_POWER_PREFIX)) if is_power else _MAX_SIGMA
        self._exponent = _compute_power_exponent(sigma)

    @property
    def is_uniform(self) -> bool:
        return self.decay == UNIFORM

    def compute_rate(self) -> float:
        """Return 1 - d for the next sample, where d is the product of the decays since the last one."""
        if not self.sample_count:
            return 1.0
        if self.is_uniform:
            return 1 / (self.sample_count + 1)
        call = 1 + self.sample_count * self.update_every
        if isinstance(self.decay, str):  # the product of (1 - 1/t)^e telescopes
            return -math.expm1(self._exponent * math.log1p(-self.update_every / call))
        if self.warmup:
            earlier_calls = range(call - self.update_every, call)
            return 1 - math.prod(min(self.decay, (1 + t) / (10 + t)) for t in earlier_calls)
        return 1 - self.decay**self.update_every
