"""Release of freed memory between the stages of an export."""

import ctypes
import gc
import platform


def release_memory() -> None:
    """Collect garbage and return freed memory to the operating system.

    glibc keeps freed blocks in its own heap, where the allocator of the next runtime cannot use them.
    """
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
