"""The typed, versioned record of a run. See docs/record-format.md."""
