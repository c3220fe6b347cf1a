"""Forward attention, written plainly."""

import json
from pathlib import Path

import numpy as np

from avo import Task

(_file,) = Path(__file__).parents[2].glob("src/*/export.json")
_SETTINGS = json.loads(_file.read_bytes())
_GPU, _GROUPED = _SETTINGS["device"] == "cuda", _SETTINGS["grouped"]
_HEADS, _KV_HEADS = ((32, 8) if _GROUPED else (16, 16)) if _GPU else ((4, 2) if _GROUPED else (2, 2))


def inputs(rng, seq, causal):
    shapes = [(2, heads, seq, 128 if _GPU else 64) for heads in (_HEADS, _KV_HEADS, _KV_HEADS)]
    arrays = [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]
    if _GPU:
        import torch

        arrays = [torch.from_numpy(array).cuda().bfloat16() for array in arrays]
    return *arrays, causal


def reference(q, k, v, causal):
    shared = np.arange(_HEADS) // (_HEADS // _KV_HEADS)
    scores = q @ k[:, shared].swapaxes(2, 3) * q.shape[-1] ** -0.5
    if causal:
        scores[..., ~np.tri(q.shape[2], dtype=bool)] = -np.inf
    if _GPU:
        return scores.softmax(-1) @ v[:, shared]
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v[:, shared]


cases = [{"seq": seq, "causal": causal} for seq in (1, 37, 256, 777) for causal in (False, True)]
task = Task(brief="Forward attention.", cases=cases, inputs=inputs, reference=reference)
