"""Other projects' task formats, each a small adapter onto `Task`."""
