"""Tools for reading, editing and evaluating torch.fx graphs. Every stage uses them."""
