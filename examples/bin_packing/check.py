from score import count_bins

assert count_bins([], 10) == 0
assert count_bins([10, 10], 10) == 2
assert count_bins([3, 7], 10) == 1
