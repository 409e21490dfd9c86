"""`python -m wgtorch`."""

import sys

from wgtorch.cli import main

if __name__ == "__main__":
    sys.exit(main())
