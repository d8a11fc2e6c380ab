"""Puts saved state back into an optimizer so that it steps as the one that saved it would have."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from seawall.training import torch_compat
from seawall.training.state import codec

Groups = list[list[Parameter]]

_GROUPS_AT_ONCE = 32


def groups_of(optimizer: Optimizer) -> Groups:
    return [list(group["params"]) for group in optimizer.param_groups]


def flat(groups: Groups) -> list[Parameter]:
    return [parameter for group in groups for parameter in group]


def saved_entries(groups: Groups, saved: Mapping[str, Any]) -> Iterator[tuple[Parameter, Any]]:
    numbers = (number for group in saved.get("param_groups", ()) for number in group["params"])
    for parameter, number in zip(flat(groups), numbers, strict=False):
        if number in saved["state"]:
            yield parameter, saved["state"][number]


def load(optimizer: Optimizer, saved: dict[str, Any], groups: Groups) -> None:
    """`groups` are the live parameters, grouped as they were at the save."""
    held = optimizer.param_groups
    del held[len(groups) :]
    for added in saved["param_groups"][len(held) :]:  # It may share a tensor with the optimizer's defaults.
        defaults = optimizer.defaults.items()
        held.append({key: each for key, each in defaults if isinstance(added.get(key), Tensor)})
    for group, parameters in zip(held, groups, strict=True):
        group["params"] = parameters
    optimizer.state.clear()  # A device may have no room for the old state beside the new.
    if len(held) > _GROUPS_AT_ONCE and _has_independent_groups(optimizer):
        _load_in_parts(optimizer, _with_ranges(saved))
    else:
        optimizer.load_state_dict(_with_ranges(saved) if _loads_as_torch_does(optimizer) else saved)
    _keep_groups(optimizer, held)
    # torch casts all state to its parameter's type, which would round float32 moments of bfloat16 weights.
    for parameter, entries in saved_entries(groups, saved):
        loaded = optimizer.state.get(parameter, {})
        for key, value in entries.items():
            cast = loaded.get(key)
            if isinstance(value, Tensor) and isinstance(cast, Tensor) and cast.dtype != value.dtype:
                loaded[key] = value.to(cast.device)


def _loads_as_torch_does(optimizer: Optimizer) -> bool:
    return type(optimizer).load_state_dict is Optimizer.load_state_dict


def _has_independent_groups(optimizer: Optimizer) -> bool:
    """A subclass or a hook may expect to see all of them, and only once."""
    is_stock = type(optimizer).__module__.startswith("torch.optim.") and _loads_as_torch_does(optimizer)
    return is_stock and not torch_compat.has_load_hooks(optimizer)


def _load_in_parts(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """torch also searches the groups for each tensor, and a script may give each parameter its own."""
    held, state, loaded = optimizer.param_groups, optimizer.state, []
    try:
        for start in range(0, len(held), _GROUPS_AT_ONCE):
            optimizer.param_groups = held[start : start + _GROUPS_AT_ONCE]
            groups = saved["param_groups"][start : start + _GROUPS_AT_ONCE]
            numbers = (number for group in groups for number in group["params"] if number in saved["state"])
            entries = {number: saved["state"][number] for number in numbers}
            optimizer.load_state_dict({"state": entries, "param_groups": groups})
            state.update(optimizer.state)
            loaded += optimizer.param_groups
    finally:
        optimizer.state, optimizer.param_groups = state, loaded + held[len(loaded) :]


def _with_ranges(saved: dict[str, Any]) -> dict[str, Any]:
    """torch searches a group's numbers for each tensor of the state, which in a list takes quadratic time."""
    groups, count = [], 0
    for group in saved["param_groups"]:
        numbers = range(count, count := count + len(group["params"]))
        groups.append(group | {"params": numbers} if group["params"] == list(numbers) else group)
    return saved | {"param_groups": groups}


def _keep_groups(optimizer: Optimizer, held: list[dict[str, Any]]) -> None:
    """torch makes new groups, and a script that had kept one would go on to change a copy."""
    for group, loaded in zip(held, optimizer.param_groups, strict=True):
        for key in group.keys() - loaded.keys():
            del group[key]
    update_groups(held, optimizer.param_groups)
    optimizer.param_groups = held


def update_groups(groups: Iterable[dict[str, Any]], settings: Iterable[Mapping[str, Any]]) -> None:
    """A rate that is a tensor is filled in place, since the script and other groups may hold it too."""
    filled: set[int] = set()
    for group, values in zip(groups, settings, strict=True):
        for key, value in values.items():
            live = group.get(key)
            is_number = isinstance(value, Tensor | float | int)
            if not (is_number and isinstance(live, Tensor) and live.numel() == 1):
                group[key] = value
            elif id(live) not in filled:
                live.detach().fill_(float(value))
                filled.add(id(live))
            elif not torch.equal(live, own := torch.full_like(live, float(value))):
                group[key] = own


def match_layouts(optimizers: Iterable[Optimizer]) -> None:
    """State comes back in row-major order, and fused kernels take it to have its parameter's strides."""
    for optimizer in optimizers:
        for parameter, entries in optimizer.state.items():
            if isinstance(parameter, Tensor) and isinstance(entries, dict):
                entries.update({key: laid_out_like(parameter, value) for key, value in entries.items()})


def laid_out_like(model: Tensor, value: Any) -> Any:
    if not isinstance(value, Tensor) or value.shape != model.shape or value.layout is not torch.strided:
        return value
    if codec.is_dtensor(value) or value.stride() == model.stride():
        return value
    return torch.empty_like(model, dtype=value.dtype, device=value.device).copy_(value)
