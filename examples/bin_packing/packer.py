def pack(sizes, capacity):
    """Returns the bins, each a list of sizes."""
    # EVOLVE-BLOCK-START
    bins = []
    for size in sizes:
        if not bins or sum(bins[-1]) + size > capacity:
            bins.append([])
        bins[-1].append(size)
    # EVOLVE-BLOCK-END
    return bins
