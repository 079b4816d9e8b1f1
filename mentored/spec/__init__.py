"""What every arithmetic shares: errors, and the spelling of numbers and rules."""
