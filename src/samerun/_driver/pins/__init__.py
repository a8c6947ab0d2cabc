"""A pin: what a check needs of its reference, in a small file that takes that side's place."""
