import os
import tempfile

from hypothesis import settings

# Tests share the cores, so idle threads must not spin. This has to precede torch's import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The modules that tests name must not be remembered as the user's own, nor their libraries kept.
_STATE = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = _STATE.name
os.environ["XDG_CACHE_HOME"] = _STATE.name

# Tests compare with exact results of a CPU, so `auto` must find no GPU. benchmarks.gpu checks one.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
