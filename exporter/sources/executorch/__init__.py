"""ExecuTorch's `.pte` files and edge programs."""
