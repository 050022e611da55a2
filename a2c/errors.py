"""The errors that the trainer raises. Each message is written for the user."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from a2c.envs.errors import EnvFailure, EnvSetupError, one_line
from a2c.envs.tracebacks import with_line

# torch, CUDA, cuBLAS, cuDNN and MPS each have their own words, and Windows has others.
OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP|MPS backend)( error:| driver error:)? out of memory|_STATUS_\w*ALLOC(ATION)?_FAILED"
    r"|can't allocate memory|Cannot allocate memory|Could not allocate bytes object"
    r"|DefaultCPUAllocator: not enough memory|std::bad_alloc"
)


class UsageError(ValueError):
    """A setting or a file is bad, and nothing was changed. The command exits with 2."""


class UnusedSetting(UsageError):
    """The user gave the setting `name`, and it would have no effect on this run."""

    name: str

    @classmethod
    def of(cls, name: str, message: str) -> "UnusedSetting":
        error = cls(message)
        error.name = name
        return error


class RunError(RuntimeError):
    """A run failed on the way. Its last checkpoint is intact. The command exits with 1."""


class OutOfMemory(RunError):
    """Memory ran out. Unlike other errors, only the rank that meets it hears of it."""


@contextmanager
def blaming(problem: str) -> Iterator[None]:
    """Turns what a user's code raises in the block into a `UsageError` led by `problem`."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{problem}: {with_line(error)}") from error


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error` says that the host's or a device's memory ran out."""
    return isinstance(error, MemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


@contextmanager
def as_our_errors(memory_advice: Callable[[], str] = str) -> Iterator[None]:
    """Turns an environment's failure or a lack of memory into a `UsageError` or a `RunError`.

    `memory_advice` returns a sentence that says what takes the memory.
    """
    try:
        yield
    except EnvSetupError as error:
        raise UsageError(str(error)) from error
    except EnvFailure as error:
        raise RunError(str(error)) from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RunError) or not is_out_of_memory(error):
            raise
        message = f"out of memory ({one_line(error):.200}). {memory_advice()}"
        raise OutOfMemory(message.rstrip()) from error
