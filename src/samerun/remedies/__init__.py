"""Applies `invariant` to an unmodified script."""
