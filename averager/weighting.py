"""Weighting schemes. Each takes checkpoints oldest first; the weights need not sum to 1."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from averager.errors import OptionError, SelectionError, Suggestion
from averager.records import Checkpoint


class Weighting(Protocol):
    """A function for the `weights` option: from checkpoints, oldest first, to a number for each.

    Example:
        >>> import numpy as np
        >>> from averager import average
        >>> inputs = [{"w": np.float32([value])} for value in (0, 4)]
        >>> average(inputs, weights=lambda checkpoints: [3**i for i in range(len(checkpoints))])["w"]
        array([3.], dtype=float32)
    """

    def __call__(self, checkpoints: Sequence[Checkpoint], /) -> Sequence[float]: ...


@dataclass(frozen=True)
class Uniform:
    """w_i = 1."""

    def __call__(self, checkpoints: Sequence[Checkpoint], /) -> Sequence[float]:
        return [1.0] * len(checkpoints)


@dataclass(frozen=True)
class Ramp:
    """w_i = i, for i = 1..N."""

    def __call__(self, checkpoints: Sequence[Checkpoint], /) -> Sequence[float]:
        return [float(i + 1) for i in range(len(checkpoints))]


@dataclass(frozen=True)
class Exponential:
    """w_i = decay ** (N - i). This is the closed form, not the recursion, which favours the oldest."""

    decay: float

    def __post_init__(self) -> None:
        if not 0 < self.decay <= 1:
            raise _create_scheme_error(f"DECAY must be above 0 and at most 1, not {self.decay}.")

    def __call__(self, checkpoints: Sequence[Checkpoint], /) -> Sequence[float]:
        return [self.decay**age for age in reversed(range(len(checkpoints)))]


def _emulate_schedule(schedule: Callable[[float], float], count: int) -> list[float]:
    """Weights whose average scales the updates after checkpoint j by schedule(j / N)."""
    return [before - after for before, after in pairwise(schedule(j / count) for j in range(count + 1))]


@dataclass(frozen=True)
class SqrtDecay:
    """w_i = sqrt(i / N) - sqrt((i - 1) / N): a learning rate that falls as 1 - sqrt(x)."""

    def __call__(self, checkpoints: Sequence[Checkpoint], /) -> Sequence[float]:
        return _emulate_schedule(lambda x: -math.sqrt(x), len(checkpoints))


@dataclass(frozen=True)
class CosineDecay:
    """w_i = f((i - 1) / N) - f(i / N): a learning rate that falls as f(x) = (1 + cos(pi x)) / 2."""

    def __call__(self, checkpoints: Sequence[Checkpoint], /) -> Sequence[float]:
        return _emulate_schedule(lambda x: (1 + math.cos(math.pi * x)) / 2, len(checkpoints))


@dataclass(frozen=True)
class Interval:
    """(e A_e - s A_s) / (e - s): the mean over steps (s, e], from running averages at both ends.

    s and e are rounded down to `period`, which by default is the stored `average_period`.
    """

    period: int | None = None

    def __call__(self, checkpoints: Sequence[Checkpoint], /) -> Sequence[float]:
        period = self.period or checkpoints[-1].scalars.get("average_period") or 1
        start, end = (
            time // period * period
            for time in _get_progress_values([checkpoints[0], checkpoints[-1]], "interval")
        )
        if end <= start:
            raise SelectionError(
                f"The interval scheme requires two checkpoints at least {period:g} steps apart, but "
                f"{checkpoints[0].path} is at {start:g} and {checkpoints[-1].path} at {end:g}. Select more.",
                code="interval_too_short",
            )
        return [-start, *[0.0] * (len(checkpoints) - 2), end]


@dataclass(frozen=True)
class Power:
    """w_i = (t_i ** (g + 1) - t_(i-1) ** (g + 1)) / t_N ** (g + 1), with t_0 = 0.

    EDM2's power profile of relative width sigma, where sigma**2 = (g + 1) / ((g + 2)**2 (g + 3)).
    """

    sigma: float

    def __post_init__(self) -> None:
        if not 1e-6 <= self.sigma < 12**-0.5:
            raise _create_scheme_error(f"SIGMA must be above 0 and below 0.2887, not {self.sigma}.")

    @property
    def gamma(self) -> float:
        """The exponent g."""
        inverse = self.sigma**-2
        return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())

    def __call__(self, checkpoints: Sequence[Checkpoint], /) -> Sequence[float]:
        gamma = self.gamma
        times = _get_progress_values(checkpoints, "power")
        if times[-1] <= 0 or any(later <= earlier for earlier, later in pairwise(times)):
            raise SelectionError(
                f"The power scheme requires increasing steps or epochs, not {times!s:.200}.",
                code="order_required",
                suggestions=[Suggestion("weight by position instead", weights="ramp")],
            )
        return [b - a for a, b in pairwise([0.0, *((time / times[-1]) ** (gamma + 1) for time in times)])]


def _get_progress_values(checkpoints: Sequence[Checkpoint], scheme: str) -> list[float]:
    for axis in ("step", "epoch", "number"):
        times = [getattr(checkpoint, axis) for checkpoint in checkpoints]
        if all(time is not None and time >= 0 for time in times):
            return times
    raise SelectionError(
        f"The {scheme} scheme requires the step or epoch of every checkpoint from {checkpoints[0].path} on. "
        "Store it in each file or its name, or pass `name_regex`.",
        code="order_required",
    )


SCHEMES: dict[str, Callable[..., Weighting]] = {
    "uniform": Uniform,
    "ramp": Ramp,
    "exponential:DECAY": Exponential,
    "sqrt-decay": SqrtDecay,
    "cosine-decay": CosineDecay,
    "interval": Interval,
    "power:SIGMA": Power,
}


def parse_scheme(text: str) -> Weighting:
    name, *arguments = text.strip().lower().replace("_", "-").split(":")
    for form, scheme in SCHEMES.items():
        if form.split(":")[0] == name:
            try:
                numbers = [float(argument) for argument in arguments]
            except ValueError:
                break
            if len(numbers) == form.count(":"):
                return scheme(*numbers)
    raise _create_scheme_error(f"{text!r} is neither numbers nor one of {', '.join(SCHEMES)}.")


def format_scheme(scheme: object) -> str | None:
    """The inverse of `parse_scheme`. Return None for any other object."""
    for form, scheme_type in SCHEMES.items():
        if type(scheme) is scheme_type:
            arguments = (str(value) for value in vars(scheme).values() if value is not None)
            return ":".join([form.partition(":")[0], *arguments])
    return None


def _create_scheme_error(problem: str) -> OptionError:
    return OptionError(f"Invalid `weights`: {problem}", code="invalid_option", option="weights")
