"""Each file here is copied beside a candidate, and turns its format's own form into `run(*inputs)`."""
