"""Makes `python -m a2c` the same as the script `a2c`."""

import sys

from a2c.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
