"""What a MODEL can name: Python code, timm, transformers, `.pt2` and ExecuTorch's files."""
