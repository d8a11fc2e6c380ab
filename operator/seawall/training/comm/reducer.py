"""Gradients in flat buckets, filled as backward produces them.

Small gradients are copied into their bucket a *chunk* at a time, and `.grad` is in the end a view of it. A
large one is a bucket by itself, and is never copied. Only one parameter of a chunk has a hook, so the Python
work of a step goes by the model's bytes and not by the number of its parameters.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import compress

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from seawall.training import failpoints, torch_compat
from seawall.training.comm import buckets
from seawall.training.comm.buckets import BackwardOrder, Bucket, clear_gradients, gradients_of, present
from seawall.training.errors import Misuse

# This much of the gradient exists twice, and backward notices a lost peer this often.
CPU_CHUNK_BYTES, GPU_CHUNK_BYTES = 256 << 10, 4 << 20


def norm(tensor: Tensor) -> Tensor:
    """Returns the Euclidean norm, in single precision at least."""
    if tensor.is_sparse:
        return norm(tensor.coalesce().values().reshape(-1))
    if tensor.is_cpu and tensor.dtype is torch.float32 and tensor.dim() == 1:
        return tensor.dot(tensor).sqrt()  # vector_norm loses digits on a long one, and is slower.
    return torch.linalg.vector_norm(tensor, dtype=torch.float32 if tensor.element_size() < 4 else None)  # type: ignore[no-any-return]


class _Chunk:
    """Neighbours in a bucket. The hook moves to whichever is still missing, and so settles on the last."""

    def __init__(
        self, parameters: list[Parameter], bucket: Bucket, offsets: list[int], arrive: Callable[..., None]
    ) -> None:
        self.parameters, self._bucket, self._offsets = parameters, bucket, offsets
        self.used = 0  # a bit for each parameter that has had a gradient in this attempt
        self._views: list[Tensor] = []
        self._attached = False  # `.grad` is the view, in which torch adds up the passes.
        self._arrive = partial(arrive, self)
        self._hook = parameters[-1].register_post_accumulate_grad_hook(self._arrive)

    def make_views(self) -> None:
        strides = (
            torch.empty_like(each, device="meta").stride() for each in self.parameters
        )  # channels_last
        shapes = (each.shape for each in self.parameters)
        self._views = list(map(self._bucket.flat.as_strided, shapes, strides, self._offsets))

    def begin(self) -> None:
        self.used = 0
        self.detach()

    def awaits_more(self) -> bool:
        """Says whether a gradient is missing. If so, the hook moves there."""
        if all(flags := present(gradients_of(self.parameters))):
            return False
        missing = compress(self.parameters, buckets.negated(flags))
        if not (candidates := list(filter(operator.attrgetter("requires_grad"), missing))):
            return False
        self._hook.remove()  # The middle one finds the last in few moves, in whichever order they come.
        self._hook = candidates[len(candidates) // 2].register_post_accumulate_grad_hook(self._arrive)
        return True

    def collect(self) -> bool:
        """Brings the parameters' gradients into the bucket. Returns whether they had any."""
        gradients = gradients_of(self.parameters)
        if not any(flags := present(gradients)):
            return False
        new = flags
        if self._attached:
            new = bytes(map(operator.and_, flags, map(operator.is_not, gradients, self._views)))
        views, sources = list(compress(self._views, new)), list(compress(gradients, new))
        if buckets.any_sparse(sources):
            raise Misuse(
                "A parameter that is not the weight of a tracked nn.Embedding(sparse=True) or nn.EmbeddingBag"
                "(sparse=True) has a sparse gradient. Make it one, or look its rows up with sparse=False."
            )
        with torch.no_grad():
            if self.used and not self._attached:
                torch_compat.add_all(views, sources)
            elif sources and self._bucket.alone and sources[0].stride() == views[0].stride():
                # The last step's memory was kept until now, in case this rank had only zeros to send.
                self._views, self._bucket.flat = sources, sources[0].as_strided((sources[0].numel(),), (1,))
            elif sources:
                torch_compat.copy_all(views, sources)
            if not (self.used or all(flags)):
                torch_compat.zero_all(list(compress(self._views, buckets.negated(flags))))
        self.used |= buckets.to_bits(flags)
        return True

    def attach(self, used: int) -> None:
        flags, self._attached = buckets.to_flags(used, len(self.parameters)), True
        buckets.set_gradients(compress(self.parameters, flags), compress(self._views, flags))

    def detach(self) -> None:
        """A gradient that comes from now on shows, and cannot write into a bucket that is on its way."""
        self._attached = False
        clear_gradients(self.parameters)

    def take(self) -> None:
        if self.collect():
            self.detach()
        self._attached = False

    def finish(self) -> None:
        self.take()
        if not self.used:
            with torch.no_grad():
                torch_compat.zero_all(self._views)

    def release(self) -> None:
        self._hook.remove()
        self._views, self._bucket.flat = [], Tensor()
        del self._arrive


def _cut(bucket: Bucket, member: Tensor) -> Iterator[slice]:
    """Yields each chunk's place among the bucket's members."""
    start, least = 0, (GPU_CHUNK_BYTES if member.is_cuda else CPU_CHUNK_BYTES) // member.element_size()
    for stop, offset in enumerate(bucket.offsets[1:], 1):
        if offset - bucket.offsets[start] >= least or stop == len(bucket.members):
            yield slice(start, stop)
            start = stop


class GradientReducer:
    """One set of parameters' gradients. An attempt is `begin`, backward passes, `flush`, a wait, `end`."""

    def __init__(self, parameters: Sequence[Parameter], idle: Collection[int] = ()) -> None:
        """The `idle` ones, given by id, get no place in a bucket."""
        self.late = False  # A gradient came after its bucket had left.
        self.woken = False  # An idle parameter has a gradient, which the sum lacks.
        self.used = 0  # a bit for each of `self.parameters` that has a gradient
        self.works: list[dist.Work] = []
        self.own_norms: list[Tensor] | None = None  # If it is a list, each bucket's joins it before the sum.
        self._buckets = buckets.plan_buckets(
            parameters, [index for index, each in enumerate(parameters) if id(each) not in idle]
        )
        self._chunks: list[list[_Chunk]] = []  # by bucket
        for number, bucket in enumerate(self._buckets):
            members, arrive = [parameters[index] for index in bucket.members], partial(self._arrive, number)
            places = _cut(bucket, members[0])
            self._chunks.append([_Chunk(members[at], bucket, bucket.offsets[at], arrive) for at in places])
            self._allocate(number)
        self._all_chunks = [chunk for chunks in self._chunks for chunk in chunks]
        self._idle = [each for each in parameters if id(each) in idle]
        self.parameters = [*(each for chunk in self._all_chunks for each in chunk.parameters), *self._idle]
        self._order = BackwardOrder(self._buckets)
        self._overlaps = True  # Buckets may leave while the last backward pass is still running.
        self._guesses = True  # A bucket that backward has gone past may leave without its unused members.
        self._reduce: Callable[[Tensor], dist.Work | None] | None = None
        self._check: Callable[[], None] = lambda: None
        self._last_pass = False
        self._sent = 0

    def _allocate(self, number: int) -> None:
        bucket, first = self._buckets[number], self._chunks[number][0].parameters[0]
        bucket.flat = (first.new_empty if bucket.alone else first.new_zeros)(bucket.offsets[-1])
        for chunk in self._chunks[number]:
            chunk.make_views()

    def begin(self, reduce: Callable[[Tensor], dist.Work | None], check: Callable[[], None]) -> None:
        """Starts an attempt. `reduce` sends a bucket, and `check` raises once the attempt is pointless."""
        clear_gradients(self._idle)
        for chunk in self._all_chunks:
            chunk.begin()
        for number, bucket in enumerate(self._buckets[: self._sent]):
            if bucket.flat.is_cpu:
                self._allocate(number)  # An abandoned all-reduce can still write to the old memory.
            else:
                bucket.flat.zero_()  # A device has no room for a second set, so its old work was waited for.
        self._reduce, self._check, self.works = reduce, check, []
        self.used, self.late, self._last_pass, self._sent = 0, False, False, 0
        self._order.begin_pass()

    def expect_last_pass(self) -> None:
        self._last_pass = self._overlaps
        for bucket, chunks in zip(self._buckets, self._chunks, strict=True) if self._overlaps else ():
            bucket.missing = set(map(id, chunks))
            for chunk in chunks:
                chunk.take()

    def _arrive(self, number: int, chunk: _Chunk, _: Tensor) -> None:
        if self._reduce is None:
            return
        self._check()
        if not self._last_pass:
            chunk.collect()
            chunk.attach(chunk.used)
            chunk.awaits_more()
            return
        missing = self._buckets[number].missing
        completed = number >= self._sent and id(chunk) in missing and not chunk.awaits_more()
        if completed:
            chunk.take()
            missing.remove(id(chunk))
        self._order.note(number, final=completed)
        while self._sent < len(self._buckets) and self._may_leave(self._sent):
            self._send_next()

    def _may_leave(self, number: int) -> bool:
        return not self._buckets[number].missing or (self._guesses and self._order.has_passed(number))

    def _send_next(self) -> None:
        assert self._reduce is not None
        for chunk in self._chunks[self._sent]:
            chunk.finish()
        flat = self._buckets[self._sent].flat
        self._sent += 1
        if self.own_norms is not None:
            self.own_norms.append(norm(flat))
        if work := self._reduce(flat):
            self.works.append(work)
        failpoints.reach("bucket sent")

    def flush(self) -> None:
        """Sends the rest in the same fixed order as every rank, with zeros for gradients that never came."""
        while self._sent < len(self._buckets):
            self._send_next()
        left_over, summed = present(gradients_of(self.parameters)), len(self.parameters) - len(self._idle)
        self.late, self.woken = 1 in left_over[:summed], 1 in left_over[summed:]
        self.used = buckets.to_bits(left_over[summed:])
        for chunk in reversed(self._all_chunks):
            self.used = self.used << len(chunk.parameters) | chunk.used

    def end(self, *, completed: bool) -> None:
        self._reduce, self.works = None, []
        if completed:
            self._sent = 0

    def wait_longer(self) -> None:
        """Answers a late gradient on any rank. It first stops guessing, and then stops overlapping."""
        self._overlaps &= self._guesses and self._order.known
        self._guesses = False

    def norms(self, rank: int, size: int) -> list[Tensor]:
        """Returns the norm of this rank's slice of each bucket. Together the ranks see each gradient once."""
        if size == 1 and self.own_norms:
            return self.own_norms
        flats = (bucket.flat for bucket in self._buckets)
        return [norm(flat[len(flat) * rank // size : len(flat) * (rank + 1) // size]) for flat in flats]

    def publish(self, used: int, scale: float) -> None:
        """Sets `.grad` of each parameter that has a bit in `used`, and so had a gradient on some rank."""
        self._order.learn()
        if scale != 1 and self._buckets:
            torch_compat.multiply_all([bucket.flat for bucket in self._buckets], scale)
        if self.late or self.woken:
            clear_gradients(self.parameters)
        for chunk in self._all_chunks:
            chunk.attach(used & (1 << len(chunk.parameters)) - 1)
            used >>= len(chunk.parameters)

    def release(self) -> None:
        """A gradient that is still published keeps its bucket's memory."""
        for chunk in self._all_chunks:
            chunk.release()
        self._buckets, self._chunks, self._all_chunks = [], [], []
