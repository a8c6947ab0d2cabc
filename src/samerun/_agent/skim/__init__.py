"""Takes a checked script from the limit of its observation to its end, without the heavy computation.

The script's own control flow goes on, so its schedule, its epochs and its evaluations can be seen. The weights stand
still, and nothing that depends on them is recorded. With `real_steps`, it wakes up for those steps.
"""
