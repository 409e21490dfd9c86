"""Verification against eager torch, and conversion to fp16."""
