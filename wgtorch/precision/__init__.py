"""Storing a Program in fewer bits, and measuring what that costs."""
