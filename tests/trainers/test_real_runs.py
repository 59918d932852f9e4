"""Forty runs that real trainers wrote, against the choices and the means in their manifest."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from averager import SelectionError, average, plan
from averager.formats import registry
from averager.storage.places import Place
from tests.errors import expect_error, get_skip_kinds
from tests.helpers import RUNS, get_used_paths

REAL = RUNS.with_name("real-runs")
MANIFEST = json.loads((REAL / "manifest.json").read_text())
# Its directory holds only the best score so far, so the third best cannot be known.
UNSCORED = {"paddlenlp_unified"} | {name for name, run in MANIFEST.items() if run["best3"] is None}


def get_options(name):
    words = MANIFEST[name]["flags"]
    options = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    return options | ({"scores": REAL / name / options["scores"]} if "scores" in options else {})


def sum_tensor(result, run):
    """The tensor may follow the key of its module."""
    tensor_name = run["tensor"].replace("/", ".")
    names = [name for name in result if f".{name.replace('/', '.')}".endswith(f".{tensor_name}")]
    return np.asarray(result[min(names, key=len)], np.float64).sum()


def list_contents(path):
    if path.is_dir():
        return {file.relative_to(path).as_posix() for file in path.rglob("*")}
    return set(
        zipfile.ZipFile(path).namelist()
        if path.suffix in (".zip", ".keras")
        else registry.load_document(Place(str(path))).tree
    )


@pytest.mark.parametrize("selection", ["best", "last"])
@pytest.mark.parametrize("name", MANIFEST)
def test_right_three_are_averaged(name, selection):
    run = MANIFEST[name]
    options = {selection: 3} | (get_options(name) if selection == "best" else {})
    if selection == "best" and name in UNSCORED:
        expect_error(SelectionError, "no_scores", plan, REAL / name, **options)
        return
    if run.get("may_refuse"):
        error = expect_error(SelectionError, "multiple_runs", plan, REAL / name, **options)
        assert error.suggestions[0] == {"steps": (None, 12)}
        options["steps"] = (None, 12)
    options |= {"ema": run["series"] == "ema"} if "series" in run else {}
    output = Path("mean" + run["suffix"])
    assert get_used_paths(average(REAL / name, output=output, **options)) == run[f"{selection}3"]
    assert not run["needs"] or set(run["needs"]) <= list_contents(output)
    result = average(REAL / name, dtype="float64", **options)
    assert sum_tensor(result, run) == pytest.approx(run[f"{selection}3_sum"], rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("name", [name for name, run in MANIFEST.items() if run["flags"]])
def test_run_without_flags_selects_correctly_or_raises(name):
    try:
        found = get_used_paths(plan(REAL / name, best=3))
    except SelectionError as error:
        assert error.code in ("no_scores", "ambiguous_metric", "unknown_direction")
    else:
        assert found == MANIFEST[name]["best3"]


@pytest.mark.parametrize("series", ["ema", "raw"])
@pytest.mark.parametrize("name", [name for name, run in MANIFEST.items() if "raw_sum" in run])
def test_each_series(name, series):
    result = average(REAL / name, last=3, ema=series == "ema", dtype="float64")
    assert sum_tensor(result, MANIFEST[name]) == pytest.approx(MANIFEST[name][f"{series}_sum"], rel=1e-6)


@pytest.mark.parametrize("name", ["nemo_ema", "mmengine_ema", "composer_ema"])
def test_default_series_is_one_that_was_evaluated(name):
    result = average(REAL / name, last=3, dtype="float64")
    assert sum_tensor(result, MANIFEST[name]) == pytest.approx(MANIFEST[name]["last3_sum"], rel=1e-6)


@pytest.mark.parametrize(
    "name", [name for name, run in MANIFEST.items() if run["scores"] and not run.get("may_refuse")]
)
def test_every_checkpoint_counts_once(name):
    assert set(get_used_paths(plan(REAL / name))) == set(MANIFEST[name]["scores"])


def test_exported_pipeline_is_not_mixed_with_checkpoints():
    result = plan(REAL / "diffusers_ema", ema=False)
    assert len(result.used) == 3 and get_skip_kinds(result)["model_index.json"] == "export"
