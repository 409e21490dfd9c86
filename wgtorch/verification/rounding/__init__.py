"""How much of a difference rounding can explain."""
