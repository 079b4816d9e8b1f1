"""What `mentored check` writes: the results as JSON, and as one HTML page."""
