"""Keeps a decoding loop's Python frames in one block of memory.

CPython keeps frames in blocks of 16 KiB, and maps and unmaps one whenever a call crosses from one
block to the next. Where that boundary falls inside a decoder layer, which depends on the depth of
the caller's own stack, a step takes up to half as long again.
"""

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def on_a_roomy_stack(work: Callable[[], Result]) -> Result:
    """`work()`, in a frame whose block has room for all the frames below it."""
    return work()


# A frame of just over 256 KiB gets a block of 512 KiB. The pages that stay unused cost nothing.
on_a_roomy_stack.__code__ = on_a_roomy_stack.__code__.replace(co_stacksize=2**15 + 1)
