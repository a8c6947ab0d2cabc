"""Is a gap between two setups real? Seeds, stored runs, executors and statistics."""
