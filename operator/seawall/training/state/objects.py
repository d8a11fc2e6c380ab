"""Reads, checks and loads one tracked object's state, under keys that no wrapper changes."""

import collections
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from seawall.training import torch_compat
from seawall.training.errors import CheckpointMismatch
from seawall.training.state import codec
from seawall.training.torch_compat import EXTRA_STATE, METADATA, WRAPPED_MODULE_KEYS

START_OVER = "Undo the change to the script, or set another spec.checkpoint.uri to start over."
_MANY_CHILDREN = 64  # Up to here, torch's own load takes no time to speak of.
_PARALLEL_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_WRAPPER_KEY = re.compile("|".join(WRAPPED_MODULE_KEYS))


class PlainKeys:
    """Maps a module's keys to those it would have without torch.compile, DDP or activation checkpointing."""

    def __init__(self, module: Module) -> None:
        self._wrapped = {
            (*self._bare(name), "module")
            for name, part in module.named_modules(remove_duplicate=False)
            if isinstance(part, _PARALLEL_WRAPPERS)
        }

    @staticmethod
    def _bare(key: str) -> tuple[str, ...]:
        return tuple(p for p in key.split(".") if p not in ("", *WRAPPED_MODULE_KEYS))

    def __call__(self, key: str) -> str:
        if not self._wrapped and not _WRAPPER_KEY.search(key):
            return key
        parts = self._bare(key)
        return ".".join(part for end, part in enumerate(parts, 1) if parts[:end] not in self._wrapped)


def kind_of(obj: object) -> str:
    if isinstance(obj, Module):
        return "Module"
    return type(obj).__name__ if isinstance(obj, Optimizer | LRScheduler) else "object"


def state_of(obj: Any) -> Any:
    state = torch_compat.state_of(obj)
    if not isinstance(obj, Module):
        return state
    plain = PlainKeys(obj)
    renamed: Any = collections.OrderedDict((plain(key), value) for key, value in state.items())
    # A wrapper comes before what it wraps, so the wrapped module's entry is the one that stays.
    setattr(renamed, METADATA, {plain(key): value for key, value in getattr(state, METADATA, {}).items()})
    return renamed


def mismatch(what: str) -> NoReturn:
    raise CheckpointMismatch(f"The saved state does not fit this script: {what}. {START_OVER}")


def some(texts: Sequence[str]) -> str:
    return ", ".join(texts[:5]) + (f" and {len(texts) - 5} more" if len(texts) > 5 else "")


def require_same_keys(owner: str, *, saved: Collection[Any], live: Collection[Any]) -> None:
    problems = []
    if unused := [repr(key) for key in saved if key not in live]:
        problems.append(f"it holds {some(unused)}, which {owner} does not have")
    if missing := [repr(key) for key in live if key not in saved]:
        problems.append(f"it lacks {some(missing)} of {owner}")
    if problems:
        mismatch("; ".join(problems))


def check_parameter(name: str, *, saved: Tensor, live: Tensor) -> None:
    if not torch.nn.parameter.is_lazy(live) and (saved.shape, saved.dtype) != (live.shape, live.dtype):
        mismatch(
            f"{name} is {saved.dtype} {list(saved.shape)} there and {live.dtype} {list(live.shape)} here"
        )


def check_module(name: str, module: Module, saved: Mapping[str, Any]) -> None:
    live, plain = state_of(module), PlainKeys(module)
    require_same_keys(repr(name), saved=saved, live=live)
    # Buffers are left to the module, since some resize themselves as they load.
    for key in (plain(key) for key, _ in module.named_parameters()):
        if key in live:
            check_parameter(f"{name}.{key}", saved=saved[key], live=live[key])


def load_module(module: Module, saved: Mapping[str, Any]) -> None:
    live, plain = module.state_dict(), PlainKeys(module)
    renamed: Any = collections.OrderedDict(
        (key, clone(saved[plain(key)]) if key.endswith(EXTRA_STATE) else saved[plain(key)]) for key in live
    )
    versions = getattr(saved, METADATA, {})
    by_live_key = {key: versions.get(plain(key), {}) for key in getattr(live, METADATA, {})}
    setattr(renamed, METADATA, versions | by_live_key)
    widest = max(len(list(part.children())) for part in module.modules())
    if widest > _MANY_CHILDREN and type(module).load_state_dict is Module.load_state_dict:
        torch_compat.load_wide_module(module, renamed)
    else:
        module.load_state_dict(renamed)


def load_other(name: str, obj: Any, saved: Any) -> None:
    keys = dict.fromkeys(saved) if isinstance(saved, Mapping) else {}
    obj.load_state_dict(saved)
    if keys:
        loaded = obj.state_dict()
        require_same_keys(repr(name), saved=keys, live={key for key in keys if key in loaded})


def clone(state: Any) -> Any:
    tree, tensors = codec.encode(state)
    return codec.decode(tree, [tensor.clone() for tensor in tensors])
