"""Rewrites into the operators that the TypeScript engine wgpu-executorch runs."""
