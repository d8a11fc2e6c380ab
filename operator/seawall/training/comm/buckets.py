"""What the reducers share: the layout of buckets, when one may leave, and `.grad` of many parameters at once.

A model may have thousands of parameters. So the functions on lists run their loops inside the interpreter's
own `map` and `compress`, and execute no line of Python for each item.
"""

import operator
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat

from torch import Tensor

BUCKET_BYTES = 25 << 20
FIRST_BUCKET_BYTES = 1 << 20  # It is small, so that the links get work early.
CPU_ALONE_BYTES = 25 << 20  # At 4 MB, a collective of its own costs gloo more CPU time than the copy.
_ALIGNMENT = 16  # Fused optimizers are slower on gradients that start off such a boundary of elements.
_TO_DIGITS, _FROM_DIGITS = bytes.maketrans(b"\0\1", b"01"), bytes.maketrans(b"01", b"\0\1")


@dataclass
class Bucket:
    members: list[int] = field(default_factory=list)  # indices of parameters
    offsets: list[int] = field(default_factory=lambda: [0])
    flat: Tensor = field(default_factory=Tensor)
    alone: bool = False
    missing: set[int] = field(default_factory=set)  # the parts whose last gradient has yet to come


def plan_buckets(parameters: Sequence[Tensor], indices: Sequence[int]) -> list[Bucket]:
    """Fills buckets from the last parameter on, since backward reaches them in about that order."""
    closed: list[Bucket] = []
    filling: dict[object, Bucket] = {}
    for index in reversed(indices):
        parameter = parameters[index]
        if parameter.nbytes >= (BUCKET_BYTES if parameter.is_cuda else CPU_ALONE_BYTES):
            closed.append(Bucket([index], [0, parameter.numel()], alone=True))
            continue
        bucket = filling.setdefault(parameter.dtype, Bucket())
        bucket.members.append(index)
        bucket.offsets.append(bucket.offsets[-1] + -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT)
        if bucket.offsets[-1] * parameter.element_size() >= (BUCKET_BYTES if closed else FIRST_BUCKET_BYTES):
            closed.append(filling.pop(parameter.dtype))
    return [*closed, *filling.values()]


class BackwardOrder:
    """Tells when backward has gone past a bucket, so that what the bucket still lacks is unused in this pass.

    It goes by how far earlier passes had come when they last wrote to that bucket. A wrong guess makes a
    gradient late, which costs a retry and never a wrong sum (rule 9).
    """

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._reach, self._furthest = list(range(len(buckets))), -1
        shared = None  # A bucket that is alone goes ahead of the one that its neighbours were filling.
        for number in reversed(range(len(buckets))):
            shared = shared if buckets[number].alone else number
            self._reach[number] = shared or number
        self.known = False  # A whole pass has been seen.

    def begin_pass(self) -> None:
        self._furthest = -1

    def note(self, bucket: int, *, final: bool) -> None:
        """A gradient has come. It is `final` if it completes a part of the bucket."""
        self._reach[bucket] = max(self._reach[bucket], self._furthest)
        if final:
            self._furthest = max(self._furthest, bucket)

    def learn(self) -> None:
        self.known |= self._furthest >= 0

    def has_passed(self, bucket: int) -> bool:
        return self.known and self._furthest > self._reach[bucket]


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Some may be None, which `present` tells."""
    return list(map(operator.attrgetter("grad"), parameters))


def present(gradients: Iterable[Tensor]) -> bytes:
    return bytes(map(operator.is_not, gradients, repeat(None)))


def set_gradients(parameters: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    deque(map(setattr, parameters, repeat("grad"), gradients), maxlen=0)


def clear_gradients(parameters: Iterable[Tensor]) -> None:
    set_gradients(parameters, repeat(None))


def any_sparse(gradients: Iterable[Tensor]) -> bool:
    return any(map(operator.attrgetter("is_sparse"), gradients))


def to_bits(flags: bytes) -> int:
    """The first flag is the lowest bit."""
    return int(flags.translate(_TO_DIGITS)[::-1] or b"0", 2)


def to_flags(bits: int, count: int) -> bytes:
    """Returns the lowest `count` bits."""
    return f"{bits:0{count}b}".encode()[::-1][:count].translate(_FROM_DIGITS)


def negated(flags: bytes) -> bytes:
    return bytes(map(operator.not_, flags))
