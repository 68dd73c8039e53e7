"""`python -m omegabuffer` is the `omegabuffer` command."""

import sys

from omegabuffer.cli import main

if __name__ == "__main__":
    sys.exit(main())
