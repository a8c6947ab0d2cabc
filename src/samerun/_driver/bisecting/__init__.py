"""Checks between two git revisions or two releases of a package, and the search for the one that made a change."""
