"""Small edits to the user's source that may remove a finding. `checking.patching` finds out whether they do.

Nothing is imported here: `serving` runs inside the user's process, which must stay light.
"""
