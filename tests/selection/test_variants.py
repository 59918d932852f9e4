"""The raw or the EMA weights."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from averager import Keeper, plan


@pytest.mark.parametrize("others", [[], ["model.norm.running_mean"]])
def test_ema_inside_state_dict_is_called_partial_only_if_it_is(others):
    names = ["model.fc.weight", "model_ema.fc.weight", *others]
    for epoch in (1, 2):
        save_file({name: np.full((2, 2), epoch, np.float32) for name in names}, f"epoch{epoch}.safetensors")
    notes = plan(["epoch1.safetensors", "epoch2.safetensors"], ema=True).notes
    assert any(note.kind == "partial_ema" for note in notes) == bool(others)


def test_keepers_ema_may_have_other_names_than_model():
    keeper = Keeper("kept", last=2)
    for step in (1, 2):
        shadows = [np.full((2, 2), 10 * step, np.float32)]
        keeper.add({"fc.weight": np.zeros((2, 2), np.float32)}, step=step, ema={"shadow_params": shadows})
    (mean,) = keeper.average(ema=True).values()
    assert (mean == 15).all()
