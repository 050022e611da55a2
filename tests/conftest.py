import os

from hypothesis import settings

# Tests share the cores, so idle threads must not spin. This has to precede torch's import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
