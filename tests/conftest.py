import os
import tempfile

from hypothesis import settings

# Tests share the cores, so idle threads must not spin. This has to precede torch's import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The modules that tests name must not be remembered as the user's own.
_STATE = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = _STATE.name

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
