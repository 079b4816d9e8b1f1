"""Test vectors for verifiers in any language. The JSON is public; this code is not."""
