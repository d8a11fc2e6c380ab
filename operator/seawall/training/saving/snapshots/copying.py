"""Copies many CPU tensors at the speed of memory."""

import contextlib
import ctypes
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

_BYTES_PER_THREAD = 16 << 20  # Less is copied before another thread has started.
_MOST_THREADS = 16  # More would only wait for memory.
_SMALL_BYTES = 32 << 10  # torch copies these on one thread, and with less ado.

Move = tuple[int, int, int]  # to, from, bytes


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]], *, threads: int) -> None:
    """Copies the second of each pair into the first, which has its shape and type.

    `copy_` divides every tensor among torch's threads and waits for the last of them, so on a busy machine
    each tensor costs a time slice. Here a thread takes whole tensors until none is left.
    """
    held = list(pairs)  # Their addresses are in use until the end.
    moves: deque[Move] = deque()
    others = []
    for target, source in held:
        size = source.nbytes
        if size > _SMALL_BYTES and size == target.nbytes and _is_flat(source) and _is_flat(target):
            moves.append((target.data_ptr(), source.data_ptr(), size))
        else:
            others.append((target, source))
    helpers = min(threads, _MOST_THREADS, sum(move[2] for move in moves) // _BYTES_PER_THREAD) - 1
    with ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="seawall-copy") as pool:
        helping = [pool.submit(_work_off, moves) for _ in range(helpers)]
        for target, source in others:
            target.copy_(source)
        _work_off(moves)
    for helper in helping:
        helper.result()


def _is_flat(tensor: Tensor) -> bool:
    """Says whether its elements are the bytes at its address, in order."""
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and not tensor.is_conj()
        and tensor.data_ptr() != 0
    )


def _work_off(moves: deque[Move]) -> None:
    with contextlib.suppress(IndexError):  # Another thread may take the last move between a look and a pop.
        while True:
            ctypes.memmove(*moves.popleft())
