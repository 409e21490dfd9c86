"""Compiles a Program to a Plan, and replays it on a WebGPU device. Imports no torch."""
