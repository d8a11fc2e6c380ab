"""Runs `training_step` on the micro-batches of a global step, and gives Lightning the result of one batch."""

import collections
import itertools
import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seawall.training.data.order import BatchPartition
from seawall.training.data.seeds import reseed
from seawall.training.errors import Misuse
from seawall.training.integrations import shards
from seawall.training.integrations.common import share_out
from seawall.training.integrations.lightning import compat, package
from seawall.training.integrations.lightning.data import to_device
from seawall.training.integrations.lightning.effects import Effects, Log, Recorder, is_number
from seawall.training.integrations.lightning.metrics import Metrics
from seawall.training.job import Job
from seawall.training.logs import log
from seawall.training.loop import misuse
from seawall.training.state import codec
from seawall.training.step import Step

WEIGHT = "loss_weight"  # in the dict that `training_step` returns: what its loss is a mean over
_HAS_LOSS, _HAS_MORE = "has a loss", "has other effects"
_PLAIN_OPTIONS = (None, "mean", "avg")

RunStep = Callable[[Any], Any]
Weighted = Sequence[tuple[Any, int]]  # a value from each micro-batch, and that micro-batch's samples


class TrainingStep:
    def __init__(self, job: Job, trainer: Any, recorder: Recorder) -> None:
        self._job, self._trainer, self._recorder = job, trainer, recorder
        self._keeps_outputs = bool(package.readers(trainer, "on_train_batch_end", 0))
        self._runs_backward = package.is_scripts(recorder.module, "backward")
        self._gradients: list[tuple[Tensor, Tensor]] = []
        self.share = 1.0  # under manual optimization, this rank's part of the batch

    def automatic(self, step: Step, run: RunStep) -> dict[str, Any] | None:
        """Leaves the gradient aside for `put_back_gradients`, since Lightning clears it after this hook."""
        parts: dict[range, tuple[object, Effects]] = {}

        def loss_of(batch: Any) -> Any:
            loss, weight, effects = self._run(run, batch)
            if samples := step.gradients.samples_in_hand:
                effects.samples, effects.first_sample = samples, step.gradients.part_in_hand.start
                self._record_means(step, effects)
                step.record(**{_HAS_LOSS: loss is not None, _HAS_MORE: bool(effects)})
                parts[step.gradients.part_in_hand] = _attempt(step), effects
            if loss is None and shards.has_mesh(self._job):
                raise Misuse(
                    "training_step returned None, and the ranks of a sharded model must all run the backward "
                    f"pass. To leave a micro-batch out, return {{'loss': loss, {WEIGHT!r}: 0}}."
                )
            if loss is None:
                return torch.zeros((), device=self._job.device, requires_grad=True), 0
            return loss if weight is None else (loss, weight)

        def run_backward(batch: Any) -> tuple[Any, Any]:
            """The script's own `backward` may enter a context that the loss needs, as `loss_parallel` is."""
            mean, weight = misuse.mean_and_weight(
                loss_of(batch), len(step.gradients.part_in_hand), "training_step"
            )
            if not weight:
                step.gradients.keep_company(lambda: self._recorder.module.backward(mean * 0))
                return 0.0, 0
            self._recorder.module.backward(total := mean * weight)
            return total, weight

        while True:
            if self._runs_backward:
                loss = step.run_backward(run_backward)
            else:
                loss = step.backward(loss_of, scaler=self._trainer.scaler)
            kept = step.gradients.calls[-1].done  # A sharded replica keeps what earlier attempts computed.
            own = [each for part, (at, each) in parts.items() if at == _attempt(step) or part in kept]
            whole = self._gather(own) if step.metrics[_HAS_MORE] else Effects(step.batch_size)
            if whole.samples == step.batch_size:  # Otherwise a rank was lost with its effects.
                break
        whole.logs += [
            _recorded_log(*each, step, self._job) for each in step.metrics.items() if each[0][0] == "["
        ]
        self._gradients = [
            (each, each.grad) for each in self._job.tracked.parameters() if each.grad is not None
        ]
        for parameter, _ in self._gradients:
            parameter.grad = None
        with self._trainer.precision_plugin.train_step_context():
            self._recorder.apply(whole)
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        if not step.metrics[_HAS_LOSS]:
            return None
        return {**whole.outputs, "loss": torch.tensor(loss, dtype=dtype, device=self._job.device)}

    def put_back_gradients(self) -> None:
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        self._gradients = []

    def manual(self, step: Step, run: RunStep) -> dict[str, Any]:
        """The step updates the weights by itself, so it runs once, on the rank's whole share."""
        job = self._job
        # A rank that has no samples runs the leader's, so that all make the same collectives.
        partition = BatchPartition((1,) * job.world_size, pairs=step.gradients.batches.needs_pairs)
        samples = len(partition.share(step.batch_size, job.rank))
        part = partition.share(step.batch_size, rank := job.rank if samples else 0)
        batch = step.gradients.batches.load(step.number, part, partition, rank)
        reseed("loss", self._trainer.data_seed, step.number, 0, part.start, device=job.device)
        self.share = samples / step.batch_size
        loss, _, effects = self._run(run, batch)
        effects.samples, effects.first_sample = samples, part.start
        effects.outputs |= {} if loss is None else {"loss": loss.detach()}
        for buffer in self._recorder.module.buffers() if job.world_size > 1 else ():
            dist.broadcast(buffer.data, 0)
        whole = self._gather([effects] if samples else [])
        reseed("body", self._trainer.data_seed, step.number, 1, device=job.device)
        with self._trainer.precision_plugin.train_step_context():
            self._recorder.apply(whole)
        if "loss" in whole.outputs:
            job.meter.loss = float(whole.outputs["loss"])
        return whole.outputs

    def average_gradients(self) -> None:
        """Call it after `manual_backward`. What earlier calls left is equal on all ranks, and stays so."""
        if self._job.world_size == 1:
            return
        parameters = [each for each in self._job.tracked.parameters() if each.requires_grad]
        used = torch.tensor([each.grad is not None for each in parameters], device=self._job.device).int()
        dist.all_reduce(used)
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for parameter, count in zip(parameters, used.tolist(), strict=True):
            if count:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                by_type.setdefault(parameter.dtype, []).append(parameter.grad)
        for gradients in by_type.values():
            flat = torch.cat([each.detach().reshape(-1) for each in gradients]).mul_(self.share)
            dist.all_reduce(flat)
            for gradient, part in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
                gradient.detach().copy_(part.view(gradient.shape))

    def _run(self, run: RunStep, batch: Any) -> tuple[Any, Any, Effects]:
        """Returns the loss, its weight, and the effects."""
        effects, module = Effects(), self._recorder.module
        batch = to_device(self._trainer, batch)
        compat.set_running_hook(module, "training_step")
        with self._recorder.capture(effects) as beyond:
            result = run(batch)
        self._recorder.ignored.update(beyond)
        for name in beyond if self._job.is_leader else ():
            log.warning(
                f"training_step changes self.{name}, which therefore follows one worker's samples and is not "
                "saved. If training depends on it, keep it in a buffer, a list or a torchmetrics metric."
            )
        self._check_counters(effects)
        if not isinstance(result, Mapping):
            return result, None, effects
        if module.automatic_optimization and result.get("loss") is None:
            raise Misuse("training_step returned a dict with no 'loss'. Add it, or return None to skip.")
        if self._keeps_outputs:
            effects.outputs = {key: value for key, value in result.items() if key != "loss"}
        return result.get("loss"), result.get(WEIGHT), effects

    def _check_counters(self, effects: Effects) -> None:
        """A count of steps is the same in every micro-batch. Nothing tells how to merge any other."""
        trainer, module = self._trainer, self._recorder.module
        known = (trainer.global_step, trainer.current_epoch, trainer.fit_loop.batch_idx)
        for name, value in effects.assigned.items():
            if not is_whole_number(value) or isinstance(value, bool):
                continue
            before = vars(module).get(name)
            if int(value) not in known and (before is None or int(value) != int(before) + 1):
                raise Misuse(
                    f"training_step changes self.{name} from {before} to {value}. It runs once for each "
                    "micro-batch, so the count would depend on the number of workers. Count in "
                    "on_train_batch_end, or with a torchmetrics.SumMetric."
                )

    def _record_means(self, step: Step, effects: Effects) -> None:
        """Means over the samples go with the step's own vote. A name says how to log the result."""
        rest = []
        for (_, turn), entry in numbered((entry[:2], entry) for entry in effects.logs):
            hook, name, value, options = entry
            plain = options.get("reduce_fx") in _PLAIN_OPTIONS and not isinstance(value, str)
            if plain and options.get("batch_size") is None:
                wide = isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64)
                dtype = codec.DTYPE_CODES[value.dtype] if wide else None
                key = json.dumps([hook, name, turn, dtype, options], sort_keys=True)
                step.record(**{key: value})
            else:
                rest.append(entry)
        effects.logs = rest

    def _gather(self, own: list[Effects]) -> Effects:
        shares = [[each.pack() for each in own]]  # What cannot be sent is refused on one rank too.
        if self._job.world_size > 1:
            shares = share_out(self._job, "the effects of training_step", lambda *_: shares[0])
        parts = [Effects.unpack(each, self._job.device) for share in shares for each in share]
        # In a retry, a micro-batch may have passed from one rank of a replica to another.
        once = {each.first_sample: each for each in parts}
        return merge([once[first] for first in sorted(once)], self._recorder.metrics)


def _attempt(step: Step) -> tuple[int, int]:
    """Returns a value that changes whenever `step.backward` starts on the batch again."""
    return len(step.gradients.calls), step.gradients.calls[-1].attempts


def _recorded_log(key: str, mean: float, step: Step, job: Job) -> Log:
    hook, name, _, dtype, options = json.loads(key)
    value = torch.tensor(mean, dtype=codec.TORCH_DTYPES[dtype], device=job.device) if dtype else mean
    return hook, name, value, options | {"batch_size": step.batch_size}


class _Ragged(Exception):
    """Tensors cannot be joined, as when each micro-batch is padded to its own length."""


def merge(parts: Sequence[Effects], metrics: Metrics) -> Effects:
    """Makes the effects of the micro-batches, in order, into those of one call on the global batch."""

    def by_key(entries: Callable[[Effects], Iterable[tuple[Any, Any]]]) -> dict[Any, list[tuple[Any, int]]]:
        found = collections.defaultdict(list)
        for each in parts:
            for key, value in entries(each):
                found[key].append((value, each.samples or 0))
        return found

    whole = Effects(sum(each.samples or 0 for each in parts))
    logs = by_key(lambda each: numbered((entry[:2], entry) for entry in each.logs))
    whole.logs = [_merge_log(each) for each in logs.values()]
    for name, added in by_key(lambda each: each.metric_parts.items()).items():
        whole.metric_parts[name] = metrics.combine(name, [part for part, _ in added])
    for calls in by_key(lambda each: numbered((call[:2], call) for call in each.metric_calls)).values():
        whole.metric_calls += _joined_or_apart(calls)
    for place, lists in by_key(lambda each: each.appended.items()).items():
        whole.appended[place] = _merge_appended(lists)
    for name, values in by_key(lambda each: each.assigned.items()).items():
        whole.assigned[name] = values[0][0] if is_whole_number(values[0][0]) else _join(values)
    for name, values in by_key(lambda each: each.outputs.items()).items():
        joined = _joined_or_apart(values)
        whole.outputs[name] = joined[0] if len(joined) == 1 else joined
    return whole


def numbered(entries: Iterable[tuple[Hashable, Any]]) -> Iterable[tuple[tuple[Hashable, int], Any]]:
    """Tells a key's second use in a micro-batch from its first."""
    seen: collections.Counter[Hashable] = collections.Counter()
    for key, value in entries:
        seen[key] += 1
        yield (key, seen[key]), value


def is_whole_number(value: Any) -> bool:
    return not value.is_floating_point() if isinstance(value, Tensor) else not isinstance(value, float)


def _merge_log(logs: Weighted) -> Log:
    hook, name, value, options = logs[0][0]
    values = [entry[2] for entry, _ in logs]
    weights = [
        samples if entry[3].get("batch_size") is None else entry[3]["batch_size"] for entry, samples in logs
    ]
    if not isinstance(value, str):  # A string names a metric.
        reductions: dict[str, Any] = {"sum": sum, "max": max, "min": min}
        reduction = reductions.get(options.get("reduce_fx", "mean").lower())
        value = reduction(values) if reduction else _mean(list(zip(values, weights, strict=True)))
    return hook, name, value, options | {"batch_size": sum(weights)}


def _merge_appended(lists: Weighted) -> list[Any]:
    if _has_one_for_each_sample(lists) or len({len(items) for items, _ in lists}) > 1:
        return [item for items, _ in lists for item in items]
    columns = ([(items[at], samples) for items, samples in lists] for at in range(len(lists[0][0])))
    return [item for column in columns for item in _joined_or_apart(column)]


def _has_one_for_each_sample(lists: Weighted) -> bool:
    return all(len(items) == samples for items, samples in lists) and any(samples > 1 for _, samples in lists)


def _joined_or_apart(values: Weighted) -> list[Any]:
    try:
        return [_join(values)]
    except _Ragged:
        return [value for value, _ in values]


def _join(values: Weighted) -> Any:
    """Values for each sample are put end to end, fractions are averaged, and counts are added."""
    first = values[0][0]
    if len(values) == 1 or isinstance(first, bool):
        return first
    if is_number(first):
        return _sum_or_mean(values)
    if isinstance(first, Tensor):
        return _join_tensors(values)
    if isinstance(first, Mapping):
        keys = dict.fromkeys(key for value, _ in values for key in value)
        return {key: _join([(value[key], count) for value, count in values if key in value]) for key in keys}
    if isinstance(first, list | tuple):
        ragged = len({len(value) for value, _ in values}) > 1
        if ragged or (isinstance(first, list) and all(len(value) == count for value, count in values)):
            return type(first)(itertools.chain(*(value for value, _ in values)))
        return type(first)(_join([(value[at], count) for value, count in values]) for at in range(len(first)))
    return first


def _join_tensors(values: Weighted) -> Any:
    if len({value.shape[1:] for value, _ in values}) > 1:
        raise _Ragged
    alike = len({value.shape for value, _ in values}) == 1
    if alike and any(len(value) % samples for value, samples in values):
        return _sum_or_mean(values)  # It may have a value for each class.
    return torch.cat([value for value, _ in values])


def _sum_or_mean(values: Weighted) -> Any:
    return sum(value for value, _ in values) if is_whole_number(values[0][0]) else _mean(values)


def _mean(values: Weighted) -> Any:
    total = sum(weight for _, weight in values)
    if len(values) == 1 or not total:
        return values[0][0]
    return sum(value * weight for value, weight in values if weight) / total
