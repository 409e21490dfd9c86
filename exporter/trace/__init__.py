"""From a module to a graph, with its state, and messages for what cannot be traced."""
