"""Catches uses of the library that would otherwise train the wrong model without a sign."""

import itertools
import numbers
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from seawall.protocol.limits import MAX_TAG_CHARACTERS
from seawall.training import torch_compat
from seawall.training.errors import Misuse
from seawall.training.state import codec
from seawall.training.state.directory import Directory
from seawall.training.state.tracked import Tracked
from seawall.training.sync.gossip import Gossip
from seawall.training.sync.strategy import AllReduce, Strategy


def check_sync(sync: object, *, lockstep: bool, has_mesh: bool) -> None:
    if not isinstance(sync, Strategy | None):
        raise Misuse(
            f"sync is {sync!r}. Pass seawall.AllReduce(), seawall.Hierarchical(), "
            "seawall.DiLoCo(every=...) or seawall.Gossip(), or leave it out."
        )
    if has_mesh and isinstance(sync, Gossip):
        raise Misuse("Gossip cannot mix sharded replicas. Use seawall.DiLoCo(every=...), or leave sync out.")
    if lockstep and not has_mesh and not isinstance(sync, AllReduce | None):
        raise Misuse(
            f"{type(sync).__name__} needs seawall.join(in_place=True), since FSDP2 and "
            "DistributedDataParallel average gradients by themselves. Track the plain model, or shard it "
            "with seawall.join(mesh=...)."
        )


def check_needs_no_process_group(name: str, obj: object) -> None:
    """Such modules hold on to a process group, which a regroup would pull from under them."""
    if isinstance(obj, Directory):
        raise Misuse(f"{name!r} is a seawall.Directory, which needs seawall.join(in_place=False).")
    parts = list(obj.modules()) if isinstance(obj, torch.nn.Module) else []
    if any(isinstance(part, DistributedDataParallel) for part in parts):
        raise Misuse(
            f"{name!r} is wrapped in DistributedDataParallel. Track the plain model, since step.backward() "
            "averages the gradients itself; or keep the wrapper and call seawall.join(in_place=False)."
        )
    if any(isinstance(part, torch.nn.SyncBatchNorm) or hasattr(part, "reshard") for part in parts):
        raise Misuse(
            f'{name!r} uses FSDP2 or SyncBatchNorm. Call seawall.join(mesh={{"dp": -1}}) for the first, or '
            "seawall.join(in_place=False) for either."
        )


def check_tracked(tracked: Tracked, device: torch.device) -> None:
    parameters = tracked.parameters()
    if not parameters:
        raise Misuse(
            "No model is tracked. Call job.track(model=model, optimizer=optimizer) before job.steps()."
        )
    if any(map(torch.nn.parameter.is_lazy, parameters)):
        raise Misuse("A lazy module has no parameters yet. Run one forward pass before job.steps().")
    for parameter in parameters:
        if parameter.requires_grad and parameter.device != device and not codec.is_dtensor(parameter):
            raise Misuse(
                f"A tracked parameter is on {parameter.device}, not {device}. Use model.to(job.device)."
            )
    reachable = tracked.reachable().values()
    for name, optimizer in tracked.objects.items():
        scheduled = isinstance(optimizer, Optimizer) and torch_compat.has_scheduler(optimizer)
        if scheduled and not any(getattr(each, "optimizer", None) is optimizer for each in reachable):
            raise Misuse(
                f"{name!r} has a learning-rate scheduler that is not tracked, so it would start over after a "
                "failure. Add it: job.track(schedule=scheduler)."
            )


def check_optimizer(optimizer: Optimizer, tracked: Tracked) -> None:
    """It is called whenever an optimizer steps in the loop's body."""
    if not _is_tracked(optimizer, tracked):
        raise Misuse(
            f"The {type(optimizer).__name__} optimizer is not tracked, so a failure would lose its state. "
            "Call job.track(optimizer=optimizer) before job.steps()."
        )


def _is_tracked(obj: object, tracked: Tracked) -> bool:
    """Every step asks this, so the search through wrapped objects comes last."""
    directly = any(obj is each for each in tracked.objects.values())
    return directly or any(obj is each for each in tracked.reachable().values())


def trainable(params: Iterable[Parameter] | None, tracked: list[Parameter]) -> list[Parameter]:
    chosen = tracked
    if params is not None:
        wanted = set(map(id, [params] if isinstance(params, Tensor) else params))
        chosen = list(itertools.compress(tracked, map(wanted.__contains__, map(id, tracked))))
        if len(chosen) < len(wanted):
            raise Misuse("step.backward(params=...) got parameters that are not tracked. Track their module.")
    if not (result := list(filter(operator.attrgetter("requires_grad"), chosen))):
        raise Misuse(
            "step.backward() has no parameter that requires a gradient. If `params` is a generator that an "
            "earlier call used up, pass a list."
        )
    return result


def enabled_scaler(scaler: Any, tracked: Tracked, device: torch.device) -> Any:
    if scaler is None or not scaler.is_enabled():
        return None
    if not _is_tracked(scaler, tracked):
        raise Misuse(
            "The GradScaler is not tracked, so ranks would scale gradients differently after a failure. "
            "Call job.track(scaler=scaler) before job.steps()."
        )
    if not torch_compat.has_scale(scaler):
        scaler.scale(torch.zeros((), device=device))  # A rank with no samples must still be able to step it.
    return scaler


def mean_and_weight(result: Any, samples: int, caller: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple):
        return result, samples
    weight = result[-1] if result else None
    if len(result) != 2 or weight is None or not is_scalar(weight):
        raise Misuse(
            f"The function given to {caller}() must return a mean, or (mean, weight) with a scalar weight."
        )
    return result[0], weight.detach() if isinstance(weight, Tensor) else float(weight)


def sum_and_weight(result: Any) -> tuple[Any, Any]:
    if result is None:
        return 0.0, 0.0
    if not (isinstance(result, tuple) and len(result) == 2 and all(map(is_scalar, result))):
        raise Misuse(
            "The function given to step.run_backward() must return the summed loss and its weight, such as "
            "the number of samples, or None on a stage that does not have the loss."
        )
    return result


def check_unscaled(divisor: int) -> None:
    if divisor != 1:
        raise Misuse(
            f"The pipeline's schedule divides the gradient by its {divisor} micro-batches, and "
            "step.run_backward() by the global batch's weight. Make the schedule with scale_grads=False, and "
            "give it a loss function that sums."
        )


def check_clip(clip: object) -> None:
    is_norm = isinstance(clip, numbers.Real) and not isinstance(clip, bool) and float(clip) > 0
    if not (clip is None or is_norm):
        raise Misuse(f"clip is {clip!r}. Give the largest norm that the gradient may have, or leave it out.")


def is_scalar(value: object) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)


def check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise Misuse(
            f"The function given to step.backward() returned a {got}. Return the micro-batch's mean loss as "
            "a tensor, without calling backward() or item() on it."
        )


def check_tag(tag: object) -> None:
    """A tag is only ever compared and shown, so it may hold whatever can be typed."""
    if tag is None:
        return
    if not (isinstance(tag, str) and tag.strip() and len(tag) <= MAX_TAG_CHARACTERS and tag.isprintable()):
        raise Misuse(
            f"job.save() got the tag {tag!r:.80}. A tag is a text of 1 to {MAX_TAG_CHARACTERS} printable "
            "characters, such as 'best'."
        )
