"""Exporting transformers' language models as programs that generate."""
