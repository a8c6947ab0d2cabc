"""Find out why a PyTorch script trains differently on more processes or another device."""

__version__ = "0.1.0"
