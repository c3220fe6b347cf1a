"""A Triton kernel. It needs an NVIDIA GPU."""

import functools

import torch

from avo import Task


def inputs(rng, rows, width):
    torch.manual_seed(int(rng.integers(1 << 31)))
    return tuple(torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((rows, width), (width,)))


def reference(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps=1e-6)


compiled = functools.cache(lambda: torch.compile(reference))

task = Task(
    brief="RMS normalisation of bf16 rows up to 16,384 wide, with eps 1e-6.",
    cases=[{"rows": 16384, "width": 4096}],
    checks=[{"rows": 3, "width": 100}],
    held_out=[{"rows": 1001, "width": 5120}],
    inputs=inputs,
    reference=reference,
    baselines={"eager": reference, "torch.compile": lambda *arguments: compiled()(*arguments)},
    device="cuda",
    time_limit=300,  # Triton and torch.compile work during their first call
)
