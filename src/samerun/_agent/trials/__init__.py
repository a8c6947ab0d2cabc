"""The part of `trials` that runs in the script's processes."""
