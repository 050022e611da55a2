"""Turns what goes wrong below the trainer into the two errors that users are promised."""

from collections.abc import Iterator
from contextlib import contextmanager

from a2c.errors import RunError, UsageError
from envs.errors import EnvFailure, EnvSetupError


@contextmanager
def as_our_errors() -> Iterator[None]:
    try:
        yield
    except EnvSetupError as error:
        raise UsageError(str(error)) from error
    except EnvFailure as error:
        raise RunError(str(error)) from error
    except MemoryError as error:
        raise RunError("out of memory. Lower --num-processes or --num-steps.") from error
