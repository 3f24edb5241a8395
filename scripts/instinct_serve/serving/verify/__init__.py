"""Prove answers in depth. `prompts`, `replies` and `verdicts` are pure; the rest asks the server."""
