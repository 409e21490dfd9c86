"""Groups of options, and what is read from them."""
