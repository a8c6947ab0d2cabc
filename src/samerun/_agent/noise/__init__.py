"""Puts other numbers into an intercepted draw. The replay and the remedies each choose the keys."""
