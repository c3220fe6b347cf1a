"""Tasks that a command of the user's own scores: task.toml, and OpenEvolve projects."""
