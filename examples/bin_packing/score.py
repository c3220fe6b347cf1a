import json
import random

from packer import pack


def count_bins(sizes, capacity):
    """A score has to check the answer that it counts."""
    bins = pack(list(sizes), capacity)
    assert sorted(size for content in bins for size in content) == sorted(sizes), "items are lost or made up"
    assert all(sum(content) <= capacity for content in bins), "a bin is too full"
    return len(bins)


if __name__ == "__main__":
    rng = random.Random(0)
    instances = [[rng.randint(20, 100) for _ in range(120)] for _ in range(20)]
    bound = sum(-(-sum(sizes) // 150) for sizes in instances)
    print(json.dumps({"bins": sum(count_bins(sizes, 150) for sizes in instances), "lower_bound": bound}))
