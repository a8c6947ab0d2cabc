"""What both kinds of process share: findings, jobs, and the files between them. It needs only the standard library."""
