"""What each drift budget gains and costs on a user's own text: `mentored tune`."""
