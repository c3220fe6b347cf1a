import torch
import triton
import triton.language as tl


@triton.jit
def normalise(x, weight, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, places = columns < width, tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + places, mask=inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / width + 1e-6)
    tl.store(out + places, row * scale * tl.load(weight + columns, mask=inside).to(tl.float32), mask=inside)


def run(x, weight):
    rows, width = x.shape
    out = torch.empty_like(x)
    normalise[(rows,)](x, weight, out, width, BLOCK=triton.next_power_of_2(width))
    return out
