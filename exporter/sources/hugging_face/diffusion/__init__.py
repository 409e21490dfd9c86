"""diffusers' pipelines from a text to a picture."""
