"""What turns files into tensors, and tensors into answers."""
