"""From a traced graph to one that has only operators that can be lowered."""
