"""Finds the operator that a device computes wrongly, and writes a small script that shows it."""
