"""From a Program to a Plan. Nothing here needs a GPU."""
