"""Checking a Program on a device, call by call, and reporting what is wrong."""
