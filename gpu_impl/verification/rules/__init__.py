"""Every rule as a map (draft, target) -> π."""
