"""Models and their caches, behind one interface: `runner.Runner`."""
