"""Environments for the trainer. Workers import this package, so it never imports torch."""

import sys

# Silences the banner that the old `gym` prints when it is imported. nes-py 8 depends on that
# package, and Stable-Baselines3 imports it wherever it is installed.
sys.modules.setdefault("gym_notices", None)  # type: ignore[arg-type]
