"""The words by which samerun knows its own scripts, and their failure from any other."""

SIGNATURE = "Written by samerun:"
FAILURE = "differs from float64 on the CPU"
