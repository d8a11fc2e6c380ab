"""Sums a rank's gradient shards with the same shards of the other replicas, while backward still runs.

The buckets hold copies. So the replica's own sum is still whole when a collective fails, and only the
samples of the replica that was lost have to be computed again.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from seawall.training import failpoints, torch_compat
from seawall.training.comm import buckets
from seawall.training.comm.buckets import BackwardOrder, Bucket, gradients_of, plan_buckets, present
from seawall.training.comm.process_group import Communicator
from seawall.training.comm.reducer import norm
from seawall.training.errors import Interrupted, Misuse
from seawall.training.torch_compat import local_part

SPARSE = (
    "A parameter has a sparse gradient, which needs seawall.join() with no arguments, or DDP under "
    "seawall.join(in_place=False). Otherwise make its embedding with sparse=False."
)


class ShardReducer:
    """An attempt is `begin`, backward passes, `flush` and `end`. A lone replica copies and sends nothing."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        unfinished: Collection[int],
        device: torch.device,
        idle: Collection[int] = (),
        copies: Callable[[Tensor], int] = lambda _: 1,
    ) -> None:
        """Two sets are given by id. `unfinished` gradients still change after backward, and `idle` parameters
        get no place in a bucket. `copies` says how many ranks of the replica hold a parameter's elements.
        """
        self.parameters, self._device = list(parameters), device
        self.late = False  # A gradient came after its bucket had left.
        self.woken = False  # An idle parameter has a gradient, which the sum lacks.
        self.used = 0  # a bit for each parameter that has a gradient
        self.own_norms: list[Tensor] | None = None  # If it is a list, it gets those of the replica's own sum.
        self._shards = [local_part(each).detach() for each in parameters]
        self._copies = list(map(copies, parameters))
        self._idle = bytes(id(each) in idle for each in parameters)
        summed = [index for index, is_idle in enumerate(self._idle) if not is_idle]
        # Older releases of FSDP2 announce an offloaded gradient while it is still on its way to the host.
        in_place = (index for index in summed if self._shards[index].device.type == device.type)
        early = [index for index in in_place if id(parameters[index]) not in unfinished]
        self._buckets = plan_buckets(self._shards, early)
        self._early = len(self._buckets)
        self._buckets += plan_buckets(self._shards, sorted(set(summed).difference(early)))
        self._bucket_of = {i: number for number, bucket in enumerate(self._buckets) for i in bucket.members}
        self._stretches = [each for bucket in self._buckets for each in self._stretches_of(bucket)]
        self._views: dict[int, Tensor] = {}
        self._communicator: Communicator | None = None
        self._lone = True
        self._works: list[Any] = []
        self._failure: str | None = None
        self._sent = 0
        # How often each gradient grows in a last pass: once as a rule, but more often in a pipeline.
        self._expected: list[int] | None = None
        self._arrivals: list[int] | None = None  # in the last pass, while that runs
        self._order = BackwardOrder(self._buckets[: self._early])
        self._overlaps = True  # Buckets may leave while the last pass is still running.
        self._as_sent: dict[int, tuple[Tensor | None, int]] = {}  # gradients and their counts of writes
        self._hooks = [
            parameters[index].register_post_accumulate_grad_hook(partial(self._arrive, index))
            for index in early
        ]

    def _stretches_of(self, bucket: Bucket) -> list[tuple[Bucket, range, int]]:
        """Cuts the bucket where the number of copies changes."""
        stretches, place = [], 0
        for copies, members in itertools.groupby(bucket.members, self._copies.__getitem__):
            start, place = place, place + len(list(members))
            stretches.append((bucket, range(bucket.offsets[start], bucket.offsets[place]), copies))
        return stretches

    def begin(self, communicator: Communicator | None) -> None:
        if communicator is None:
            self._views.clear()
        elif not self._views:
            for bucket in self._buckets:
                self._allocate(bucket)
        else:
            for bucket in self._buckets[: self._sent]:
                if bucket.flat.is_cpu:
                    self._allocate(bucket)  # An abandoned all-reduce can still write to the old memory.
                else:
                    bucket.flat.zero_()  # An aborted one can leave anything between the views.
        self._communicator, self._lone, self._works, self._failure = communicator, not communicator, [], None
        self.late, self._sent, self._arrivals = False, 0, None
        self._order.begin_pass()

    def _allocate(self, bucket: Bucket) -> None:
        bucket.flat = self._shards[bucket.members[0]].new_zeros(bucket.offsets[-1], device=self._device)
        for index, offset in zip(bucket.members, bucket.offsets, strict=False):
            shard = self._shards[index]
            self._views[index] = bucket.flat[offset : offset + shard.numel()].view(shard.shape)

    def expect_last_pass(self) -> None:
        if self._communicator and self._overlaps:
            self._arrivals = [0] * len(self.parameters)
            if expected := self._expected:
                for bucket in self._buckets:
                    bucket.missing = set(filter(expected.__getitem__, bucket.members))

    def _arrive(self, index: int, _: Tensor) -> None:
        if self._arrivals is None:
            return
        number = self._bucket_of[index]
        self._arrivals[index] += 1
        self.late |= number < self._sent
        final = self._expected is not None and self._arrivals[index] == self._expected[index]
        self._order.note(number, final=final)
        if final:
            self._buckets[number].missing.discard(index)
            while self._sent < self._early and self._may_leave(self._sent):
                for member in self._buckets[self._sent].members:
                    gradient = self.parameters[member].grad
                    writes = 0 if gradient is None else torch_compat.write_count(gradient)
                    self._as_sent[member] = gradient, writes
                self._send_next()

    def _may_leave(self, number: int) -> bool:
        return not self._buckets[number].missing or self._order.has_passed(number)

    def _changed_since_sent(self, index: int) -> bool:
        """No hook tells of code that writes to `.grad` by itself, as a zero-bubble schedule does."""
        gradient, (sent, writes) = self.parameters[index].grad, self._as_sent[index]
        return gradient is not None and (gradient is not sent or torch_compat.write_count(gradient) != writes)

    def _send_next(self) -> None:
        """It never raises Interrupted, since this rank's mates would be left waiting in their backward."""
        assert self._communicator is not None
        bucket, self._sent = self._buckets[self._sent], self._sent + 1
        if self._failure:
            return
        gradients = gradients_of(map(self.parameters.__getitem__, bucket.members))
        views, flags = list(map(self._views.__getitem__, bucket.members)), present(gradients)
        sources = list(map(local_part, compress(gradients, flags)))
        if buckets.any_sparse(sources):
            raise Misuse(SPARSE)
        with torch.no_grad():
            if sources:
                torch_compat.copy_all(list(compress(views, flags)), sources)
            if not all(flags):
                torch_compat.zero_all(list(compress(views, buckets.negated(flags))))
        if self.own_norms is not None:
            self.own_norms.append(norm(bucket.flat))
        try:
            if len(bucket.flat):
                self._works.append(self._communicator.all_reduce(bucket.flat))
            failpoints.reach("bucket sent")
        except Interrupted as error:
            self._failure = str(error)

    def flush(self) -> list[Any]:
        """Sends the rest, and returns the works to wait for. Raises Interrupted."""
        if not self.late and any(map(self._changed_since_sent, self._as_sent)):
            self.late, self._overlaps = True, False
        if arrivals := self._arrivals:
            self._expected, self._arrivals = list(map(max, self._expected or arrivals, arrivals)), None
            self._order.learn()
        while self._communicator and self._sent < len(self._buckets):
            self._send_next()
        if self._failure:
            raise Interrupted(self._failure)
        flags = present(gradients_of(self.parameters))
        self.used, self.woken = buckets.to_bits(flags), not self._lone and any(compress(flags, self._idle))
        if self._lone and self.own_norms is not None:
            self.own_norms += self._norms_of_gradients()
        return self._works

    def end(self, *, completed: bool) -> None:
        self._communicator, self._works, self._arrivals, self._as_sent = None, [], None, {}
        if completed:
            self._sent = 0

    def _own_gradients(self) -> list[Tensor]:
        gradients = gradients_of(self.parameters)
        return list(map(local_part, compress(gradients, present(gradients))))

    def _norms_of_gradients(self) -> list[Tensor]:
        return [norm(each if each.is_sparse else each.reshape(-1)) for each in self._own_gradients()]

    def norms(self, turn: int, turns: int) -> list[Tensor]:
        """Each replica has a turn, so that together the ranks count each element of the sum once."""
        if self._lone:
            copies = compress(self._copies, buckets.to_flags(self.used, len(self.parameters)))
            found = list(zip(self.own_norms or self._norms_of_gradients(), copies, strict=True))
        else:
            found = []
            for bucket, at, count in self._stretches:
                part = at[len(at) * turn // turns : len(at) * (turn + 1) // turns]
                found.append((norm(bucket.flat[part.start : part.stop]), count))
        return [each if count == 1 else each / math.sqrt(count) for each, count in found]

    def publish(self, used: int, scale: float) -> None:
        """Sets `.grad` of each parameter that has a bit in `used`, and so had a gradient on some rank."""
        flags = buckets.to_flags(used, len(self.parameters))
        buckets.clear_gradients(compress(self.parameters, buckets.negated(flags)))
        sums = self._own_gradients() if self._lone else [bucket.flat for bucket in self._buckets]
        if scale != 1 and sums:
            torch_compat.multiply_all(sums, scale)
        for index in compress(range(len(flags)), flags):
            parameter = self.parameters[index]
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if self._lone:
                continue
            gradient, total = local_part(parameter.grad), self._views[index]
            if (gradient.device, gradient.stride()) != (total.device, total.stride()):
                gradient.copy_(total)  # It is offloaded, or not in row-major order.
            elif gradient is parameter.grad:
                parameter.grad = total
            else:
                torch_compat.set_local_part(parameter.grad, total)

    def release(self) -> None:
        self._buckets, self._stretches, self._views = [], [], {}
        for hook in self._hooks:
            hook.remove()
