"""The searches of `avo evolve`: one-shot operators with their populations, and several agents. See `methods.py`."""
