"""Generating tokens and text from a program that `export_generator` made."""
