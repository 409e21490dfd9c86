"""Operators that torch is taught, so that a whole layer stays one call while it is traced."""
