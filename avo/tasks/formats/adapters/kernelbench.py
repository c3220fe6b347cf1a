"""Builds ModelNew from the same random state as the reference, so that its weights are the same."""

import importlib
import pickle
from pathlib import Path
from typing import Any

import torch

_kernel = importlib.import_module("kernel")
_seed, _device, _arguments, _random = pickle.loads(Path(__file__).with_suffix(".pickle").read_bytes())
torch.set_grad_enabled(False)
torch.manual_seed(_seed)
_model = _kernel.ModelNew(*_arguments).to(_device)


def run(*inputs: Any) -> Any:
    if _random:
        torch.manual_seed(_seed)
    return _model(*inputs)
