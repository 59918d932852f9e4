"""Plots of a plan, and of the scores of sliding windows."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from averager.errors import OptionError, OutputError, Suggestion
from averager.records import Plan, TimelineEntry
from averager.storage import atomic, paths

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_MAX_LABELLED_CELLS = 8  # on each side of the distance matrix


class _Axis(NamedTuple):
    label: str
    positions: dict[str, float]  # by checkpoint


def validate_plot_path(path: str, *, overwrite: bool) -> None:
    if not path.lower().endswith(_SUFFIXES):
        raise OptionError(
            f"--plot must end in one of {', '.join(_SUFFIXES)}, not {path}.", code="invalid_option"
        )
    if os.path.isdir(path):
        raise OutputError(
            f"The plot {path} is a directory. Choose another name.", code="output_exists", path=path
        )
    if os.path.lexists(path) and not overwrite:
        suggestion = Suggestion("replace it", overwrite=True)
        raise OutputError(f"The plot {path} already exists.", code="output_exists", suggestions=[suggestion])
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise OptionError(
            "--plot requires the plot extra: pip install matplotlib", code="missing_dependency"
        ) from None


@contextmanager
def _create_figure(path: str, size: tuple[float, float]) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False}):  # a $ in a name stays a $
        figure = Figure(figsize=size, layout="constrained")
        yield figure
        with atomic.create_workspace(path) as workspace:
            staged_path = os.path.join(workspace, paths.get_name(path))
            figure.savefig(staged_path, dpi=130)
            atomic.publish_path(staged_path, path)


def draw_plan(plan: Plan, path: str) -> None:
    """Draw the scores, weights and distances of the checkpoints, and the trials of a soup."""
    axis = _choose_axis(plan.timeline, plan.used)
    with _create_figure(path, (11, 7)) as figure:
        panels = figure.subplot_mosaic(
            [["scores", "distances"], ["weights", "trials" if plan.trials else "distances"]],
            width_ratios=[1.3, 1],
        )
        panels["weights"].sharex(panels["scores"])
        _draw_scores(panels["scores"], plan, axis)
        _draw_weights(panels["weights"], plan, axis)
        _draw_distances(panels["distances"], plan, axis)
        if plan.trials:
            _draw_trials(panels["trials"], plan)


def draw_curves(
    checkpoints: Sequence[TimelineEntry], curves: Mapping[str, Mapping[str, float]], path: str
) -> None:
    """Draw each labelled curve of scores, given by checkpoint name. The first is that of the checkpoints."""
    axis = _choose_axis(checkpoints, checkpoints)
    with _create_figure(path, (8, 4.8)) as figure:
        panel = figure.subplots()
        for index, (label, scores) in enumerate(curves.items()):
            positions = [axis.positions[name] for name in scores]
            panel.plot(positions, list(scores.values()), ".-", label=label, color=None if index else "0.6")
        panel.set(xlabel=axis.label, ylabel="evaluation", title="Each average, at its newest checkpoint")
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.legend()


def _choose_axis(timeline: Sequence[TimelineEntry], required: Sequence[TimelineEntry]) -> _Axis:
    """Choose a counter that gives distinct positions and covers `required`, or else the index."""
    for counter in ("epoch", "step"):
        positions = {row.full_name: value for row in timeline if (value := getattr(row, counter)) is not None}
        is_distinct = len(set(positions.values())) == len(positions)
        is_integral = all(isinstance(value, int) for value in positions.values())
        if is_distinct and is_integral and all(row.full_name in positions for row in required):
            return _Axis(counter, positions)
    return _Axis("checkpoint", {row.full_name: number for number, row in enumerate(timeline, 1)})


def _draw_scores(panel: Any, plan: Plan, axis: _Axis) -> None:
    def get_points(rows: Sequence[TimelineEntry]) -> tuple[list[float], list[float | None]]:
        scored = [row for row in rows if row.score is not None and row.full_name in axis.positions]
        return [axis.positions[row.full_name] for row in scored], [row.score for row in scored]

    panel.plot(*get_points(plan.timeline), ".-", color="0.6", label="checkpoints")
    panel.plot(*get_points(plan.used), "o", color="C3", ms=9, label="averaged")
    direction = {"max": " (higher is better)", "min": " (lower is better)", None: ""}[plan.mode]
    panel.set(
        xlabel=axis.label, ylabel=f"{plan.metric}{direction}" if get_points(plan.timeline)[0] else "no scores"
    )
    panel.set_title(f"{len(plan.used)} of {len(plan.timeline)} checkpoints averaged")
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.legend()


def _draw_weights(panel: Any, plan: Plan, axis: _Axis) -> None:
    positions = [axis.positions[row.full_name] for row in plan.used]
    panel.stem(positions, [row.weight for row in plan.used], linefmt="C3-", markerfmt="C3o", basefmt="0.6")
    panel.set(xlabel=axis.label, ylabel="weight", title="Weight in the average")


def _draw_distances(panel: Any, plan: Plan, axis: _Axis) -> None:
    rows = [plan.used[index] for index in plan.distances]
    percentages = 100 * np.array(list(plan.distances.values()))
    image = panel.imshow(percentages, cmap="Blues", vmin=0)
    labels = [f"{axis.positions[row.full_name]:.15g}" for row in rows]
    has_cell_labels = len(rows) <= _MAX_LABELLED_CELLS
    panel.set_xticks(range(len(rows)), labels, rotation=0 if has_cell_labels else 90)
    panel.set_yticks(range(len(rows)), labels)
    panel.set(xlabel=axis.label, title="Distance between the inputs")
    panel.figure.colorbar(image, label="% of the norm (sampled)", shrink=0.6)
    for (row, column), value in np.ndenumerate(percentages) if has_cell_labels else ():
        color = "white" if value > 0.6 * percentages.max() else "black"
        panel.text(column, row, f"{value:.3g}", ha="center", va="center", color=color, fontsize=9)


def _draw_trials(panel: Any, plan: Plan) -> None:
    scored = [(number, trial) for number, trial in enumerate(plan.trials, 1) if trial.score is not None]
    running_best = [(number, trial.score) for number, trial in scored if trial.accepted]
    running_best.append((len(plan.trials), running_best[-1][1]))
    panel.plot(
        *zip(*((number, trial.score) for number, trial in scored), strict=True),
        "o",
        color="0.6",
        label="trials",
    )
    panel.step(*zip(*running_best, strict=True), where="post", color="C3", label="running best")
    panel.set(xlabel="trial", ylabel="evaluation", title=f"{len(plan.trials)} trials")
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.legend()
