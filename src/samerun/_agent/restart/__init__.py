"""Records the state that a restart from a checkpoint must bring back."""
