"""How much of a gap each cause explains: a check finds the causes, and trials undo each in turn."""
