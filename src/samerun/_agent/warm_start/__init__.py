"""A parent that has imported the script's libraries once, and forks each process that samerun asks for."""
