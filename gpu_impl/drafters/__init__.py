"""Sources of drafted tokens, behind one interface: `drafter.Drafter`."""
