"""Is a gap between two setups real? Seeds, stored runs, executors and statistics.

Nothing is imported here: `reseed` and `watch` run inside the user's process, which must stay light.
"""
