"""Trains an A2C agent. See `python run_a2c.py --help`."""

import sys

from a2c.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
