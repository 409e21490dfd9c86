REFUSED: frozenset[str] = frozenset()
