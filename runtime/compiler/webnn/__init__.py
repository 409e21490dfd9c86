"""The second target: from a Program to the calls of WebNN's `MLGraphBuilder`, as plain data."""
