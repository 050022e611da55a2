"""Settings of the whole process, which the command may change and a library may not."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MB = 2**20


def tune_process() -> None:
    """Call before torch is imported."""
    _keep_idle_threads_off_the_cores()
    _keep_freed_memory()


def _keep_idle_threads_off_the_cores() -> None:
    """OpenMP's threads spin for milliseconds after their work, just when the workers need the
    cores."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "20000")
        os.environ.setdefault("KMP_BLOCKTIME", "1")


def _keep_freed_memory() -> None:
    """glibc hands each update's activations back to the system, and then faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 1024 * MB) or libc.mallopt(M_MMAP_THRESHOLD, 32 * MB)
        libc.mallopt(M_TRIM_THRESHOLD, 1024 * MB)
