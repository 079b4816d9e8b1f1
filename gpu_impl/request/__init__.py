"""One request: its settings, its text so far, and its result."""
