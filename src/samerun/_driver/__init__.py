"""Runs in samerun's own process. It never imports torch or `_agent`."""
