"""From texts, recordings and pictures to tensors. The tasks share these."""
