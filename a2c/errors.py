"""What the trainer raises. Each message is written for the user."""

from importlib.util import find_spec
from pathlib import Path


class UsageError(ValueError):
    """Bad settings or a bad file. Nothing was changed. The command exits with 2."""


class RunError(RuntimeError):
    """A run failed on the way. Its last checkpoint is intact. The command exits with 1."""


class OutOfMemory(RunError):
    """Unlike other faults, only the rank that meets it knows of it."""


def check_envs_is_ours() -> None:
    """Many projects have an envs.py, and Python imports theirs in place of our package."""
    found = find_spec("envs")
    origin = Path(found.origin) if found and found.origin else None
    if origin and not (origin.parent / "vector" / "subproc.py").exists():
        culprit = origin.parent if origin.name == "__init__.py" else origin
        raise UsageError(
            f"{culprit} hides this trainer's own package `envs`. "
            f"Rename it, say to my_{culprit.name}."
        )
