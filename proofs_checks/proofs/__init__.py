"""Proofs that z3 checks, for every vocabulary size. `proof.py` says how one is written."""
