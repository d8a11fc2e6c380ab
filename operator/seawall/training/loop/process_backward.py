"""An attempt at the gradient where each process is a whole replica, and can be interrupted at any point."""

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.nn import Parameter

from seawall.training.comm.reducer import GradientReducer
from seawall.training.comm.sparse import SparseReducer, sparse_parameters
from seawall.training.loop.backward import Backward
from seawall.training.loop.calls import Call, GradientBallot, Overflow
from seawall.training.membership.group import Group
from seawall.training.tables.server import ParameterServer


@dataclass
class ProcessBackward(Backward[GradientReducer]):
    """Dense gradients are summed in buckets, sparse ones by row, and a sharded table's at its holders."""

    tables: ParameterServer | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._sparse_ids, self._sparse = sparse_parameters(self.state.tracked.submodules()), SparseReducer([])

    def _new_reducer(self, parameters: list[Parameter]) -> GradientReducer:
        others = self._sparse_ids | (self.tables.handles if self.tables else set())
        return GradientReducer([each for each in parameters if id(each) not in others], self.idle.ids)

    def attempt(self, call: Call, group: Group) -> GradientBallot:
        if call.attempts:
            self._start_over(call)
        self._begin_attempt(call, group)
        self._reducer.own_norms = call.own_norms if self.screening.is_on() else None
        ballot, reducer, completed = GradientBallot(), self._reducer, False
        communicator = group.sync_group.communicator
        index, size = group.sync_group.index, len(group.sync_group.ranks)
        is_sparse = map(self._sparse_ids.__contains__, map(id, call.parameters)) if self._sparse_ids else ()
        self._sparse = SparseReducer(list(itertools.compress(call.parameters, is_sparse)))
        self._sparse.begin()
        reducer.begin(communicator.all_reduce if communicator else lambda _: None, group.check)
        try:
            with self._pulled(call, group):
                self.meter.begin_passes()
                ballot.out_of_memory = self._compute_share(call, group)
                self.meter.end_passes()
                started = time.monotonic()
                reducer.flush()
                own = self._sparse.own_norms() + (self.tables.own_norms() if self.tables else [])
                norms = self.tables.push(call.parameters) if self.tables else []
            with self.meter.waiting():
                self._sparse.reduce(communicator, index, size)
            self._await_sums(communicator, reducer.works, started)
            completed = True
        finally:
            reducer.end(completed=completed)
        norms += [*reducer.norms(index, size), *self._sparse.norms(index)]
        call.own_norms += own if reducer.own_norms is not None else []  # The screen sees these gradients too.
        self._fill(ballot, call, group, norms)
        ballot.late, ballot.woken, ballot.used = reducer.late, reducer.woken, reducer.used
        return ballot

    def _pulled(self, call: Call, group: Group) -> contextlib.AbstractContextManager[None]:
        """Fetches the rows of the sharded tables that this rank's share names."""
        if not self.tables:
            return contextlib.nullcontext()
        self.tables.check_scaler(call.scaler)
        partition, (own,) = self.batches.shares(call.step, group)
        return self.tables.pulled([self.batches.load(call.step, part, partition, group.slot) for part in own])

    def _compute_share(self, call: Call, group: Group) -> Overflow | None:
        partition, parts = self.batches.shares(call.step, group)

        def before_last_backward() -> None:
            group.check()
            self._reducer.expect_last_pass()

        for number, part in enumerate(own := parts[0]):
            try:
                if number and partition.group_size:
                    self._buffers.between_groups()
                batch = self.batches.load(call.step, part, partition, group.slot)
                self._pass(call, batch, part, before_last_backward if part is own[-1] else group.check)
            except (RuntimeError, MemoryError) as error:
                self._check_splittable(error, len(part))
                return Overflow(len(part), group.pod)  # The rank still sends its buckets (rule 10).
            self.meter.worked()
        self.meter.samples, call.done = sum(map(len, own)), own
        return None

    def _pass(
        self, call: Call, batch: Any, part: range, before_backward: Callable[[], None] = lambda: None
    ) -> None:
        with self.tables.rows_for(batch) if self.tables else contextlib.nullcontext():
            if call.request.runs_backward:  # It may hold several backward passes, so no bucket leaves early.
                self._run_backward(call, batch, part)
                return
            mean, weight = self._forward(call, batch, part)
            before_backward()
            if weight is not None:
                self._backward(call, mean * weight * self._scale(call), only_chosen=call.chosen)

    def _publish(self, used: int, scale: float) -> None:
        super()._publish(used, scale)
        self._sparse.publish(scale)
        if self.tables:
            self.tables.commit(scale, finite=not self._diverged)

    def reason_to_retry(self, call: Call, tally: GradientBallot, group: Group) -> str | None:
        if tally.late:
            self._reducer.wait_longer()
        return super().reason_to_retry(call, tally, group)
