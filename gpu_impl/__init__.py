"""Torch kernels and the decoder, for any device."""
