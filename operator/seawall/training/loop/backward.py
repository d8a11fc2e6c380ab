"""The work inside `step.backward`: one attempt at the global batch's gradient, and what its tally means.

`StepLoop.backward` repeats the attempt until a vote has passed that asks for no retry. This class holds what
all replicas have in common. `ProcessBackward` serves one that is a single process, and `ReplicaBackward` one
whose processes meet in the script's own collectives.
"""

import abc
import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from seawall.protocol.control import EventReport, IncidentReport
from seawall.protocol.terms import Action, Cause
from seawall.training import failpoints, torch_compat
from seawall.training.comm import buckets
from seawall.training.comm.process_group import Communicator
from seawall.training.comm.reducer import norm
from seawall.training.data.seeds import reseed
from seawall.training.errors import DeviceOutOfMemory, Misuse
from seawall.training.health import integrity
from seawall.training.logs import log
from seawall.training.loop import misuse
from seawall.training.loop.batches import StepBatches
from seawall.training.loop.calls import Call, GradientBallot, Request
from seawall.training.loop.idle import IdleParameters
from seawall.training.loop.screening import Screening
from seawall.training.membership.group import Group
from seawall.training.progress import ProgressMeter
from seawall.training.state import codec
from seawall.training.state.buffers import Buffers
from seawall.training.state.local import LocalState
from seawall.training.torch_compat import local_part

KEPT_REDUCERS = 4
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "CUBLAS_STATUS_ALLOC_FAILED")


class Reducer(Protocol):
    parameters: list[Parameter]  # in the order of the bits that say which are used

    def publish(self, used: int, scale: float) -> None: ...

    def release(self) -> None: ...


R = TypeVar("R", bound=Reducer)


@dataclass
class Backward(abc.ABC, Generic[R]):
    state: LocalState
    batches: StepBatches
    meter: ProgressMeter
    device: torch.device
    report: Callable[[IncidentReport | EventReport], None]
    screening: Screening

    def __post_init__(self) -> None:
        tracked = self.state.tracked
        self._parameters, self._buffers = tracked.parameters(), Buffers(tracked.submodules())
        self._reducers: dict[tuple[int, ...], R] = {}
        self.idle = IdleParameters(tracked)
        self._laid_out_for = self.idle.ids
        self.stage = 0  # of a pipeline
        self._first_bit = 0  # that of this stage's first parameter, in a ballot
        self._checks_weights = self._diverged = False
        self._seed_name = "loss"
        self.calls: list[Call] = []  # those of the present step
        self.computing = False  # The loss function is running.
        self.samples_in_hand = 0  # A micro-batch that only keeps the ranks in lockstep counts as none.
        self.part_in_hand = range(0)  # the micro-batch's place in the global batch
        self.unfinished = False  # A call has raised, so the state is that of no step.

    @abc.abstractmethod
    def attempt(self, call: Call, group: Group) -> GradientBallot:
        """Computes this rank's share, and returns only once the sum over all ranks has arrived (rule 1)."""

    @abc.abstractmethod
    def _new_reducer(self, parameters: list[Parameter]) -> R: ...

    @abc.abstractmethod
    def _pass(self, call: Call, batch: Any, part: range) -> None:
        """Adds a micro-batch's gradient, times `_scale`, to the parameters'."""

    def keep_company(self, run_backward: Callable[[], object]) -> None:
        """Runs the backward pass of a micro-batch that counts for nothing, only if mates need it there."""

    def _scale(self, call: Call) -> float:
        """Returns the factor between the gradient that the passes leave and that of the summed loss."""
        return 1.0 if call.request.runs_backward else 1 / self.batches.order.size(call.step)

    def describe(self, call: Call) -> str:
        """Names the call's vote. Ranks that name it differently are out of step."""
        return f"call {call.index + 1} of step.backward(), for {len(call.parameters)} parameters"

    def begin_step(self) -> None:
        """A gradient left from the last step would be applied here, and not in a joiner."""
        for call in self.calls:
            buckets.clear_gradients(call.parameters)
        self.calls.clear()
        self.batches.forget()

    def record(self, values: dict[str, Any]) -> None:
        if not self.computing:
            raise Misuse("step.record() belongs inside the function that is given to step.backward().")
        for name, value in values.items():
            mean, weight = value if isinstance(value, tuple) and len(value) == 2 else (value, None)
            if not misuse.is_scalar(mean) or not (weight is None or misuse.is_scalar(weight)):
                raise Misuse(f"step.record({name}=...) needs the micro-batch's mean, or (mean, weight).")
            mean, weight = _detached(mean), self.samples_in_hand if weight is None else _detached(weight)
            if self.samples_in_hand:
                self.calls[-1].records.append((name, mean, weight))

    def begin_call(self, request: Request) -> Call:
        parameters = misuse.trainable(request.params, self._parameters)
        scaler = misuse.enabled_scaler(request.scaler, self.state.tracked, self.device)
        misuse.check_clip(request.clip)
        self.unfinished = True
        self.calls.append(Call(self.state.step + 1, len(self.calls), request, parameters, scaler))
        self._choose_reducer(parameters)
        self._buffers.remember()
        self.screening.screen.begin_call(self.calls[-1].index)
        return self.calls[-1]

    def _choose_reducer(self, parameters: list[Parameter]) -> None:
        if self._laid_out_for is not self.idle.ids and self._laid_out_for != self.idle.ids:
            self.close()
        self._laid_out_for, key = self.idle.ids, tuple(map(id, parameters))
        if (reducer := self._reducers.get(key)) is None:
            if len(self._reducers) == KEPT_REDUCERS:
                self._reducers.pop(next(iter(self._reducers))).release()
            reducer = self._reducers[key] = self._new_reducer(parameters)
        self._reducer = reducer

    def _begin_attempt(self, call: Call, group: Group) -> None:
        call.attempts, call.own_norms = call.attempts + 1, []
        self.batches.source = self.screening.source(group)

    def _start_over(self, call: Call) -> None:
        """Undoes what an earlier attempt has computed."""
        self._buffers.roll_back()
        self.batches.forget()
        call.losses, call.records, call.done = [], [], []

    def _run(self, call: Call, batch: Any, part: range, *, counts: bool = True) -> Any:
        place = self.batches.order.seed, call.step, call.index, part.start
        reseed(self._seed_name, *place, device=self.device)
        self.computing, self.part_in_hand, self.samples_in_hand = True, part, len(part) if counts else 0
        try:
            return call.request.fn(batch)
        finally:
            self.computing = False

    def _forward(self, call: Call, batch: Any, part: range, *, counts: bool = True) -> tuple[Tensor, Any]:
        """Returns the micro-batch's mean loss and its weight, which is None if it is to count for nothing."""
        result = self._run(call, batch, part, counts=counts)
        mean, weight = misuse.mean_and_weight(result, len(part), "step.backward")
        misuse.check_loss(mean)
        failpoints.reach("forward")
        # A micro-batch with nothing to count, such as one of padding alone, often has a mean of 0/0. Asking a
        # GPU would stall it, so its weights are looked at only once such a micro-batch has been met.
        if not counts or ((self._checks_weights or not getattr(weight, "is_cuda", False)) and weight == 0):
            return mean, None
        call.losses.append((mean.full_tensor().detach() if codec.is_dtensor(mean) else mean.detach(), weight))
        return mean, weight

    def _run_backward(self, call: Call, batch: Any, part: range, *, counts: bool = True) -> None:
        with self._sparing_others(call), torch_compat.schedules_scaling_by(misuse.check_unscaled):
            total, weight = misuse.sum_and_weight(self._run(call, batch, part, counts=counts))
        failpoints.reach("forward")
        if counts and (weight := float(weight)):
            call.losses.append((_detached(total) / weight, weight))

    def _backward(self, call: Call, loss: Tensor, *, only_chosen: bool) -> None:
        with contextlib.nullcontext() if only_chosen else self._sparing_others(call):
            (call.scaler.scale(loss) if call.scaler else loss).backward(
                inputs=call.parameters if only_chosen else None
            )

    @contextlib.contextmanager
    def _sparing_others(self, call: Call) -> Iterator[None]:
        """Keeps the gradients outside `params` as they are, through a backward pass that fills them all."""
        others: list[Parameter] = []
        if call.chosen:
            chosen = bytes(map(set(map(id, call.parameters)).__contains__, map(id, self._parameters)))
            others = list(itertools.compress(self._parameters, buckets.negated(chosen)))
        held = buckets.gradients_of(others)
        buckets.clear_gradients(others)
        try:
            yield
        finally:
            buckets.set_gradients(others, held)

    def _check_splittable(self, error: BaseException, size: int) -> None:
        """Returns if the device is out of memory, and a smaller micro-batch may fit."""
        known = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not (known or any(text in str(error) for text in _OUT_OF_MEMORY)):
            raise error
        if (grouped := self.batches.group_size) or size == 1:
            unit = f"one group of {size} samples. Lower group_size" if grouped else "one sample. Shorten it"
            raise DeviceOutOfMemory(
                f"The device cannot hold {unit}, use activation checkpointing or a lower precision, "
                "or shard the model with FSDP2"
            ) from error

    def _smaller(self, size: int) -> int:
        return 2 if size == 3 and self.batches.needs_pairs else size // 2

    def _await_sums(self, communicator: Communicator | None, works: Sequence[Any], started: float) -> None:
        works = [*works, *self._buffers.fetch_leaders(communicator)]
        if communicator:
            with self.meter.waiting():
                communicator.wait(works)
            self.meter.communication_seconds += time.monotonic() - started

    def _fill(
        self, ballot: GradientBallot, call: Call, group: Group, norms: Sequence[Tensor], stage: int | None = 0
    ) -> None:
        """This is the step's one synchronisation with the device. Without a `stage`, the loss is left out."""
        pairs = [*call.losses, *((mean, weight) for _, mean, weight in call.records)]
        tensors = [each for pair in pairs for each in pair if isinstance(each, Tensor)]
        numbers = iter(integrity.to_numbers([*tensors, *call.own_norms, *norms]))
        self.meter.after_synchronising()
        values = [[next(numbers) if isinstance(each, Tensor) else each for each in pair] for pair in pairs]
        losses = values[: len(call.losses)]
        ballot.empty_micro_batch = any(weight == 0 and not math.isfinite(mean) for mean, weight in losses)
        loss = sum(mean * weight for mean, weight in losses)
        if stage is not None:
            ballot.losses, ballot.loss_weights = {stage: loss}, {stage: sum(weight for _, weight in losses)}
        for (name, _, _), (mean, weight) in zip(call.records, values[len(losses) :], strict=True):
            ballot.add_mean(name, mean, weight)
        own_norm, samples = (
            math.hypot(*itertools.islice(numbers, len(call.own_norms))),
            sum(map(len, call.done)),
        )
        if call.own_norms and samples:
            self.screening.fill(ballot, own_norm / (self._scale(call) * samples), group)
        ballot.squares = sum(each * each for each in numbers)
        ballot.bad_losses = {} if math.isfinite(loss) else {group.rank: group.pod}
        ballot.not_finite = not math.isfinite(loss + (0 if call.scaler else ballot.squares))

    def reason_to_retry(self, call: Call, tally: GradientBallot, group: Group) -> str | None:
        """Removes the cause, if the tally has one. All ranks of the sync group decide alike."""
        if reason := self._mend(call, tally, group):
            self.screening.screen.drop_inquiry()
            return reason
        if tally.not_finite or (ruling := self.screening.rule(tally)) is None:
            return None
        for report in self.screening.blame(ruling, call.step):
            self._tell(group, report)
        if self.screening.screen.turn(tally.group):  # The leader is about to get another rank's samples.
            self._buffers.hold()
        else:
            self._buffers.let_go()
        self._start_over(call)
        return ruling.reason

    def _mend(self, call: Call, tally: GradientBallot, group: Group) -> str | None:
        self._checks_weights |= tally.empty_micro_batch
        if tally.out_of_memory:
            samples, pod = tally.out_of_memory.samples, tally.out_of_memory.pod
            size = self.state.micro_batch_size = self._smaller(samples)
            if self.device.type == "cuda":
                self._start_over(call)
                self._reducer.publish(0, 1)
                torch.cuda.empty_cache()
            text = f"{samples} samples did not fit at step {call.step}. The micro-batch is now {size}."
            self._tell(group, IncidentReport(Cause.DEVICE_OOM, Action.SHRINK_MICRO_BATCH, text, pod, size))
            return f"a micro-batch did not fit on the device of {pod}"
        if tally.woken:
            self.idle.wake(self._reducer.parameters, tally.used >> self._first_bit)
            self._choose_reducer(call.parameters)
            return "a parameter that had been unused has a gradient. From now on it is summed too"
        if tally.late:
            return "a gradient came after its bucket had left. From now on buckets wait for it"
        if tally.empty_micro_batch:
            self._start_over(call)
            return "a micro-batch with a weight of 0 has no finite mean. From now on those are skipped"
        if tally.not_finite and not (call.not_finite or call.scaler or self._diverged):
            call.not_finite = tally
            self._start_over(call)
            return (
                "the loss or gradient is not finite, and a second try tells a passing fault from divergence"
            )
        return None

    def commit(self, call: Call, tally: GradientBallot, group: Group) -> tuple[float, float]:
        """Gives the parameters their gradient. Returns the global batch's loss and that gradient's norm."""
        if not call.scaler:
            self._judge_finiteness(call, tally, group)
        self.unfinished, (loss, weight), clip = False, tally.loss_and_weight(), call.request.clip
        correction = 1 / (self._scale(call) * weight) if weight else 0.0
        correction = 1.0 if math.isclose(correction, 1, rel_tol=1e-15) else correction  # It saves a pass.
        grad_norm = math.sqrt(tally.squares) * correction / (call.scaler.get_scale() if call.scaler else 1)
        if clip is not None and math.isfinite(grad_norm):
            correction *= min(1.0, clip / (grad_norm + 1e-6))  # This is what clip_grad_norm_ does.
        self.idle.note(self._reducer.parameters, tally.used >> self._first_bit)
        self._publish(tally.used >> self._first_bit, correction)
        self._buffers.commit(loss_is_finite=math.isfinite(loss))
        call.losses, call.records = [], []
        return loss / weight if weight else 0.0, grad_norm

    def _publish(self, used: int, scale: float) -> None:
        self._reducer.publish(used, scale)

    def _judge_finiteness(self, call: Call, tally: GradientBallot, group: Group) -> None:
        self._diverged = tally.not_finite
        if call.not_finite and self._diverged:
            text = f"The loss or gradient of step {call.step} is not finite, twice."
            text += " The job fails if that reaches the weights."
            self._tell(group, EventReport("LossNotFinite", text, warning=True))
        elif call.not_finite:
            pods = set(call.not_finite.bad_losses.values())
            text = f"The gradient of step {call.step} was not finite, and was finite when computed again."
            culprit = pods.pop() if len(pods) == 1 else None
            self._tell(group, IncidentReport(Cause.CORRUPTION, Action.RETRY, text, culprit))

    def _tell(self, group: Group, news: IncidentReport | EventReport) -> None:
        """Every rank logs it, and one reports it."""
        if group.sync_group.index == 0:
            self.report(news)
        else:
            log.warning(news.message)

    def dry_run(self, call: Call, slots: int) -> tuple[float, float]:
        """Runs a finished call on its first micro-batch, to no effect. Returns the loss and gradient norm."""
        partition = self.batches.partition_by((1,) * slots)
        part = partition.micro_batches(self.batches.order.size(call.step), 0)[0]
        held = buckets.gradients_of(call.parameters)
        self._buffers.remember()
        try:
            buckets.clear_gradients(call.parameters)
            self.batches.forget()
            self._pass(call, self.batches.load(call.step, part, partition, 0), part)
            gradients = (local_part(each.grad) for each in call.parameters if each.grad is not None)
            norms = [norm(each).double() / (self._scale(call) * len(part)) for each in gradients]
            numbers = integrity.to_numbers([*(torch.as_tensor(mean) for mean, _ in call.losses), *norms])
            return sum(numbers[: len(call.losses)]), math.hypot(*numbers[len(call.losses) :])
        finally:
            call.losses, call.records, self.calls[-1].records = [], [], []
            self._buffers.roll_back()
            buckets.set_gradients(call.parameters, held)

    def close(self) -> None:
        for reducer in self._reducers.values():
            reducer.release()
        self._reducers.clear()


def _detached(scalar: Any) -> Tensor | float:
    if codec.is_dtensor(scalar):
        return scalar.full_tensor().detach().clone()
    return scalar.detach().clone() if isinstance(scalar, Tensor) else float(scalar)
