"""The typed, versioned record of a run, and its files. See docs/record-format.md."""
