"""What one request may ask for. docs/guides/serve.md states each of these."""

BODY_BYTES = 8 * 2**20
NESTING = 64
CHOICES = 128  # n times the number of prompts
SCHEMA_BYTES = 64 * 2**10
STOPS = 32
STOP_CHARACTERS = 256  # also of lossless_after
TOP_LOGPROBS = 20
TOKENIZED_CHARACTERS = 1_000_000
