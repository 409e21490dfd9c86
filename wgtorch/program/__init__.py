"""The portable program: its model, file format, validation and passes."""
