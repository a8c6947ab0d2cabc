"""`python -m samerun`."""

import sys

from samerun.cli import main

if __name__ == "__main__":
    sys.exit(main())
