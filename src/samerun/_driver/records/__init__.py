"""Reads records, and arranges them and what the replay measured for the rules."""
