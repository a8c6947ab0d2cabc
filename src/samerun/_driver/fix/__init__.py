"""From findings to cures: the plans for the remedies, and patches to the user's source."""
