"""save.py torch|paddle: saves known values with the installed release, into a folder named after it."""

import argparse
import sys
from pathlib import Path

import numpy as np

framework = __import__(sys.argv[1])
folder = Path(__file__).with_name(f"{sys.argv[1]}-{framework.__version__.partition('+')[0]}")
folder.mkdir(exist_ok=True)
values = np.arange(6, dtype="float32").reshape(2, 3)

if sys.argv[1] == "torch":
    torch = framework
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    model[0].weight.data = torch.tensor(values.T.tolist()).t()
    model[1].half()
    facts = {"epoch": 3, "args": argparse.Namespace(lr=0.1), "val_loss": np.float64(0.5)}
    state = dict(facts, model=model.state_dict())
    torch.save(state, str(folder / "state.pt"))
    torch.save(state, str(folder / "state.legacy"), _use_new_zipfile_serialization=False)
    torch.save(model, str(folder / "module.pt"))  # a legacy one would hold torch's source
    if "--safetensors" in sys.argv:
        from safetensors.torch import save_file

        save_file(
            {k: t.contiguous() for k, t in model.state_dict().items()},
            folder / "state.safetensors",
            {"a": "b"},
        )
else:
    paddle = framework
    model = paddle.nn.Sequential(paddle.nn.Linear(2, 3), paddle.nn.BatchNorm1D(3))
    model[0].weight.set_value(values)
    for protocol in (2, 4):
        paddle.save(model.state_dict(), str(folder / f"flat{protocol}.pdparams"), protocol=protocol)
    paddle.save({"model": model.state_dict(), "epoch": 3}, str(folder / "nested.pdparams"))
