"""Intercepts an unmodified script's calls, and finds its own lines on the stack."""
