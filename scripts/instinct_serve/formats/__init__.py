"""Stored and printed JSON. Its keys are spelled out here, so that no rename in the code reaches them."""
