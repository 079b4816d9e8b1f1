"""The same problems in float64, and as convex programs (`mentored.solvers.convex`)."""

from mentored.solvers._curve import Breakpoint, Curve
from mentored.solvers._solution import Solution

__all__ = ["Breakpoint", "Curve", "Solution"]
