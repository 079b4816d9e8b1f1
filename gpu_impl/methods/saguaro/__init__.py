"""Saguaro (Kumar, Dao and May, arXiv 2603.03251): a process that drafts during verification."""
