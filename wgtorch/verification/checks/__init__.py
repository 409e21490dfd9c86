"""`verify`, and a file for each of its checks."""
