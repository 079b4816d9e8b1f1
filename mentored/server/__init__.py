"""The OpenAI API over the scheduler. `mentored serve` is its only public face."""
