"""A PyTorch module. Its weights are inputs, so a candidate gets fresh ones with each call."""

import functools

import torch
from torch import nn

from avo import Task

DEVICE = "cpu"  # or "cuda"


class Block(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


module = Block().eval()


def inputs(rng, tokens):
    torch.manual_seed(int(rng.integers(1 << 31)))
    weights = {name: 0.1 * torch.randn(weight.shape, device=DEVICE) for name, weight in module.named_parameters()}
    return torch.randn(tokens, 128, device=DEVICE), weights


@torch.no_grad()
def reference(x, weights):
    return torch.func.functional_call(module, weights, x)


compiled = functools.cache(lambda: torch.compile(reference))

task = Task(
    brief="`run(x, weights)` returns x + down(gelu(up(norm(x)))). `weights` is the state dict of a LayerNorm `norm` "
    "and two Linear layers, `up` and `down`.",
    cases=[{"tokens": 256}],
    held_out=[{"tokens": 77}],
    inputs=inputs,
    reference=reference,
    baselines={"eager": reference, "torch.compile": lambda *arguments: compiled()(*arguments)},
    device=DEVICE,
    time_limit=300,  # torch.compile works during its first call
)
