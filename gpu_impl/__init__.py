"""Torch kernels and the decoder, for any device."""

from mentored.gpu_impl.verification.public import mentor, verify

__all__ = ["mentor", "verify"]
