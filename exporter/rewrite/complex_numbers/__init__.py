"""Complex tensors, which a program holds as their real and imaginary parts."""
