"""An attempt at the gradient where the processes of a replica meet in the script's own collectives.

The replica first makes its passes, which nothing interrupts, and in which all of its ranks take part equally
often. Each rank's shards are then summed across the replicas. If that fails, the replica keeps what it has
computed, and the next attempt deals out only the samples that nobody has kept.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel

from seawall.training import failpoints
from seawall.training.comm.ballots import Ballot, Gather
from seawall.training.comm.buckets import clear_gradients
from seawall.training.comm.shard_reducer import ShardReducer
from seawall.training.data.order import uncovered
from seawall.training.errors import DeviceOutOfMemory
from seawall.training.loop.backward import Backward
from seawall.training.loop.calls import Call, GradientBallot, Overflow
from seawall.training.membership.group import Group
from seawall.training.mesh.gradients import ReplicaGradients
from seawall.training.mesh.parallelism import Parallelism
from seawall.training.mesh.shape import DATA


@dataclass
class _Kept(Ballot):
    samples: Gather[tuple[tuple[int, ...], ...]] = field(
        default_factory=dict
    )  # ranges, by each replica's first rank


@dataclass
class ReplicaBackward(Backward[ShardReducer]):
    parallelism: Parallelism
    all_report: Callable[[str, object], bool]  # says whether all mates soon report one value under a key
    keeps_sums: bool  # Other replicas may be lost while this one goes on, and all share one gradient.

    def __post_init__(self) -> None:
        super().__post_init__()
        tracked = self.state.tracked
        self._gradients = ReplicaGradients(tracked, self.parallelism)
        self._wrappers = [each for each in tracked.submodules() if isinstance(each, DistributedDataParallel)]
        self._wrapped = bool(self.parallelism.sharded or self.parallelism.wrapped)
        self.keeps_sums &= not self.batches.needs_pairs  # BatchNorm's statistics follow the first samples.
        self._planned_in = (0, 0)  # the key of the latest group in which the replicas compared their samples
        self._rounds = 0
        self.stage, self._first_bit = self.parallelism.stage, self.parallelism.first_parameter
        if self.stage:  # The stages of a pipeline must not drop out alike.
            self._seed_name = f"loss of stage {self.stage}"

    def _new_reducer(self, parameters: list[Parameter]) -> ShardReducer:
        unfinished = self._gradients.unfinished(parameters)
        return ShardReducer(parameters, unfinished, self.device, self.idle.ids, self.parallelism.copies)

    def describe(self, call: Call) -> str:
        return (
            f"call {call.index + 1} of step.backward()" if self.parallelism.stages else super().describe(call)
        )

    def attempt(self, call: Call, group: Group) -> GradientBallot:
        missing = self._missing_samples(call, group)
        self._begin_attempt(call, group)
        clear_gradients(() if call.done else call.parameters)
        self._reducer.own_norms = call.own_norms if self.screening.is_on() else None
        ballot, reducer, completed = GradientBallot(), self._reducer, False
        communicator = group.sync_group.communicator if group.size > self.parallelism.place.size else None
        reducer.begin(communicator)
        try:
            self.meter.begin_passes()
            ballot.out_of_memory = self._compute_share(call, group, missing)
            self.meter.end_passes()
            started = time.monotonic()
            self._await_sums(communicator, reducer.flush(), started)
            completed = True
        finally:
            reducer.end(completed=completed)
        stage = self.parallelism.stage if self.parallelism.counts_samples else None
        sync_group, width = group.sync_group, self.parallelism.place.size
        norms = reducer.norms(sync_group.index // width, len(sync_group.ranks) // width)
        self._fill(ballot, call, group, norms, stage)
        ballot.late, ballot.woken, ballot.pieced = reducer.late, reducer.woken, missing is not None
        ballot.used = reducer.used << self._first_bit
        return ballot

    def _missing_samples(self, call: Call, group: Group) -> list[range] | None:
        """Returns None if they are all of the batch.

        A rank cannot know whether another has made an attempt in an earlier group. So the replicas compare
        at their first attempt in each group, as well as in a retry.
        """
        if not self.keeps_sums:
            if call.attempts:
                self._start_over(call)
            return None
        if not call.attempts and self._planned_in == group.key:
            return None
        mine = _Kept()
        if call.done and group.place.rank == 0:
            mine.samples = {group.rank: tuple((each.start, each.stop) for each in call.done)}
        tally = group.vote("0 the samples that are done", mine)
        self._planned_in = group.key
        self.batches.forget()
        kept = [range(*each) for ranges in tally.samples.values() for each in ranges]
        return uncovered(kept, self.batches.order.size(call.step)) if kept else None

    def _compute_share(self, call: Call, group: Group, missing: list[range] | None) -> Overflow | None:
        place, size = self.parallelism.place, self.batches.order.size(call.step)
        partition, parts = self.batches.shares(call.step, group, place.extent(DATA), missing)
        own, count = parts[place.coordinate(DATA)], max(map(len, parts))
        filler = range(0)
        largest = max((len(each) for ranges in parts for each in ranges), default=0)
        if count > len(own):  # BatchNorm needs two samples, but the device may have room for only one.
            filler = range(min(size, partition.group_size or min(2, largest)))
        if count and call.request.runs_backward:
            self._gradients.prepare_discarding()
        for number in range(count):
            part, self._rounds = own[number] if number < len(own) else filler, self._rounds + 1
            try:
                if (number or call.done) and partition.group_size:
                    self._buffers.between_groups()
                batch = self.batches.load(call.step, part, partition, group.slot)
                with self._syncing(last=number == count - 1):
                    self._pass(call, batch, part, counts=part is not filler)
            except (RuntimeError, MemoryError) as error:
                self._check_splittable(error, len(part))
                return self._recover(call, group, largest, error)
            self.meter.worked()
        if count:
            with self.meter.waiting():
                self._gradients.finish(call.parameters, self._buffers)
            call.done += [each for ranges in parts for each in ranges]
        self.meter.samples += sum(map(len, own)) if place.is_first_but_for(DATA) and not call.index else 0
        failpoints.reach("replica's passes done")
        return None

    @contextlib.contextmanager
    def _syncing(self, *, last: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if last:
                self._reducer.expect_last_pass()
            for wrapper in () if last else self._wrappers:
                stack.enter_context(wrapper.no_sync())
            yield

    def _pass(self, call: Call, batch: Any, part: range, *, counts: bool = True) -> None:
        if call.request.runs_backward:
            with contextlib.nullcontext() if counts else self._gradients.discarding():
                self._run_backward(call, batch, part, counts=counts)
            return
        mean, weight = self._forward(call, batch, part, counts=counts)
        scale = self._scale(call) * self.parallelism.data_size  # The gradients are averaged along "dp".
        loss = mean.nan_to_num() * 0 if weight is None else mean * weight * scale
        # The mean of no weight is often 0/0, whose gradient is not finite even when it is multiplied by 0.
        with self._gradients.discarding() if weight is None else contextlib.nullcontext():
            self._backward(call, loss, only_chosen=call.chosen and not self._wrapped)

    def keep_company(self, run_backward: Callable[[], object]) -> None:
        with self._gradients.discarding():
            run_backward()

    def _scale(self, call: Call) -> float:
        return 1 / self.parallelism.data_size if call.request.runs_backward else super()._scale(call)

    def _recover(self, call: Call, group: Group, samples: int, error: BaseException) -> Overflow:
        """Answers a device's lack of memory. It raises unless all mates have stopped at one collective."""
        position = None if self._wrappers else self._gradients.position_in_collectives()
        with self.meter.waiting():
            alike = position is not None and self.all_report(f"out of memory/{self._rounds}", position)
        if not alike:
            message = f"The device cannot hold {samples} samples"
            raise DeviceOutOfMemory(message, micro_batch_size=self._smaller(samples)) from error
        self._gradients.reset(call.parameters)
        self._start_over(call)
        return Overflow(samples, group.pod)
