"""Self-contained pages. `page` is the shell, `drawing` makes pictures, and `result` is the page of a check."""
