"""A setting of the C allocator that suits a simulation."""

import ctypes
import os
import platform
from functools import cache


@cache
def keep_freed_memory() -> None:
    """Each client frees what the next one needs. Left alone, glibc returns it to the system and faults it in again."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)
