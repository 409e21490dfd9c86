"""A Program evaluated in eager torch, and how far another result is from that."""
