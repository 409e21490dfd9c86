"""From a rewritten graph to a Program."""
