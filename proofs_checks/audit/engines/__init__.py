"""The audit from end to end: the engine drafts and verifies, and only its text is judged."""
