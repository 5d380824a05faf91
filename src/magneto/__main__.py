"""`python -m magneto`."""

import sys

from magneto._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
