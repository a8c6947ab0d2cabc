"""The ways in which a kernel keeps a process, and all that it starts, from changing files. Each raises OSError where
the machine does not offer it."""
