"""Runs in the user's interpreter, which need not have samerun's dependencies. `start` is the way in.

It imports the standard library, and torch and numpy only once the script has.
"""
