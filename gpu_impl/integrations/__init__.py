"""Mentored decoding inside other libraries."""
