"""Importing this silences the banner that the old `gym` prints when it is imported.

nes-py 8 depends on that package, and Stable-Baselines3 imports it wherever it is installed.
"""

import sys

sys.modules.setdefault("gym_notices", None)  # type: ignore[arg-type]
