"""What samerun and a warm parent process must agree on."""
