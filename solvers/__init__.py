"""The same problems in float64, and as convex programs (`mentored.solvers.convex`)."""

from mentored.solvers.curve import Breakpoint, Curve
from mentored.solvers.solution import Solution

__all__ = ["Breakpoint", "Curve", "Solution"]
