"""Stands in for hardware that is not there: GPUs, and their arithmetic."""
