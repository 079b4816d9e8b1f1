"""Which setting is fastest within a limit on drift, on a user's own text: `mentored tune`."""
