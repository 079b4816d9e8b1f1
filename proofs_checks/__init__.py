"""Claims about the mathematics, and the checks that test them."""
