"""Make a training run independent of the number of processes."""
