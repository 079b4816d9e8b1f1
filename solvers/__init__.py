"""The same problems in float64, and as convex programs."""
