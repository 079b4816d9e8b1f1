"""Rules and verification on tensors. No model is needed here.

A function with a `static` argument has two modes. Static code runs a fixed number of steps on
fixed shapes and never reads a value back, as a GPU needs. Eager code does only the work that
the values call for, which is faster on a CPU.
"""
