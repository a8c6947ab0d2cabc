"""Getting into an unmodified script's processes, and intercepting its calls there.

Everything that runs inside a user's process imports only the standard library and what the script
itself has imported, because that interpreter may not be the one that samerun is installed in.
"""
