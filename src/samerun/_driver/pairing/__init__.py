"""Which steps and samples of the two sides belong together, worked out from their records."""
