"""Where a side runs: its private folder and sandbox, and the wait for its end."""
