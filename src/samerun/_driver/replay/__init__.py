"""The controlled experiment: the same weights and the same samples on both sides, and then compare the step.

`inside` runs in the script's processes. The rest runs in samerun's own, and never imports torch.
"""
