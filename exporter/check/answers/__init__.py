"""Compares a named model's answer with its own library's, from the raw input onwards.

The graph is checked elsewhere. Here our preparation and our answer run around the torch module, so
no GPU is needed and no precision blurs the result. There is a file for each kind of input.
"""
