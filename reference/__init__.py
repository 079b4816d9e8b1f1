"""The exact oracle, in `Fraction` and mpmath."""
