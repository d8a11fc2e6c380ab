"""Copies many CPU tensors at the speed of memory, and looks for NaN on the way."""

import ctypes
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_BYTES_PER_THREAD = 16 << 20  # Less is copied before another thread has started.
_MOST_THREADS = 16  # More would only wait for memory.
_SMALL_BYTES = 32 << 10  # torch copies these on one thread, and with less ado.
_CACHED_BYTES = 512 << 10  # A piece of this size that has been read is still in the core's cache.
_ON_ONE_THREAD = (torch.float32, torch.float64, torch.bfloat16)  # That is how torch takes their norms.

MEASURABLE = (*_ON_ONE_THREAD, torch.float16)  # the types that have a norm

Move = tuple[Tensor, Tensor, bool]  # to, from, and whether it is watched


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]], *, threads: int, watched: Container[int] = ()) -> bool:
    """Copies the second of each pair into the first, which has its shape and type.

    Returns `surely_finite` of the pairs whose positions are `watched`, and reads large ones only once.

    `copy_` divides every tensor among torch's threads and waits for the last of them, so on a busy machine
    each tensor costs a time slice. Here a thread takes whole tensors until none is left.
    """
    moves: deque[Move] = deque()
    others, unseen, moved_bytes = [], [], 0
    for index, (target, source) in enumerate(pairs):
        size, watch = source.nbytes, index in watched
        by_address = size > _SMALL_BYTES and size == target.nbytes and _is_flat(source) and _is_flat(target)
        on_the_way = by_address and watch and source.dtype in _ON_ONE_THREAD
        if by_address:
            moves.append((target, source, on_the_way))
            moved_bytes += size
        else:
            others.append((target, source))
        if watch and not on_the_way:
            unseen.append(source)
    helpers = min(threads, _MOST_THREADS, moved_bytes // _BYTES_PER_THREAD) - 1
    with ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="seawall-copy") as pool:
        helping = [pool.submit(_work_off, moves) for _ in range(helpers)]
        for target, source in others:
            target.copy_(source)
        verdicts = [surely_finite(unseen), _work_off(moves)]
    return all([*verdicts, *(helper.result() for helper in helping)])


def surely_finite(tensors: Sequence[Tensor]) -> bool:
    """A norm can overflow though its terms are finite, so False only says that they need a closer look.

    On a GPU it takes a few kernels for each type, however many tensors there are.
    """
    return not tensors or bool(torch.nn.utils.get_total_norm(tensors).isfinite())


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


def _work_off(moves: deque[Move]) -> bool:
    norms = []
    for target, source, watched in _taken_from(moves):
        to = target.data_ptr()
        for piece in source.view(-1).split(_CACHED_BYTES // source.itemsize) if watched else (source,):
            if watched:
                norms.append(torch.linalg.vector_norm(piece))
            ctypes.memmove(to, piece.data_ptr(), piece.nbytes)
            to += piece.nbytes
    return not norms or bool(torch.stack(norms).isfinite().all())


def _taken_from(moves: deque[Move]) -> Iterator[Move]:
    while True:
        try:  # Another thread may take the last move between a look and a pop.
            yield moves.popleft()
        except IndexError:
            return
