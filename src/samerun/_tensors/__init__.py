"""What `_agent`, `invariant` and `guard` share, and that needs torch. Each idea has one module here."""
