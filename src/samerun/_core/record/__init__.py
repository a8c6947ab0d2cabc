"""The typed, versioned record of a run. See docs/reference/record-format.md."""
