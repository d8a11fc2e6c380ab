"""The objects that make up a job's state, and how saved state goes back into them."""

import collections
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from seawall.training import codec
from seawall.training.directory import Directory
from seawall.training.errors import CheckpointMismatch, Misuse

_START_OVER = "Undo the change to the script, or set another spec.checkpoint.uri to start over."
_PARALLEL_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


class Tracked:
    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.state: dict[Any, Any] = {}  # job.state
        self.watched: list[Module] = []  # saved by a framework, but checked like the tracked ones
        self.sync: Any = None  # the sync strategy, if it has state

    def add(self, name: str, obj: Any) -> None:
        if not all(callable(getattr(obj, method, None)) for method in ("state_dict", "load_state_dict")):
            raise Misuse(
                f"job.track({name}=...) got a {type(obj).__name__}, which lacks state_dict() or "
                f"load_state_dict(). Keep plain values in job.state[{name!r}]."
            )
        if self.objects.setdefault(name, obj) is not obj:
            raise Misuse(f"job.track() already has another object named {name!r}. Choose a new name.")

    def modules(self) -> list[Module]:
        return list(dict.fromkeys(obj for obj in self.objects.values() if isinstance(obj, Module)))

    def directories(self) -> list[Directory]:
        return [obj for obj in self.objects.values() if isinstance(obj, Directory)]

    def parameters(self) -> list[Parameter]:
        """Those of the modules and then those that only an optimizer has, each once."""
        found = [each for module in (*self.modules(), *self.watched) for each in module.parameters()]
        return list({id(parameter): parameter for parameter in (*found, *self.optimized())}.values())

    def optimized(self) -> list[Parameter]:
        optimizers = (obj for obj in self.objects.values() if isinstance(obj, Optimizer))
        return [parameter for optimizer in optimizers for parameter in _parameters_of(optimizer)]

    @property
    def sharded(self) -> bool:
        buffers = (buffer for module in self.modules() for buffer in module.buffers())
        # FSDP2 shows plain parameters between a forward pass and its backward pass.
        return any(map(codec.is_dtensor, (*self.parameters(), *buffers))) or any(
            hasattr(part, "reshard") for module in self.modules() for part in module.modules()
        )

    def state_dict(self) -> dict[str, Any]:
        """The whole state, by reference."""
        return {
            "kinds": {name: _kind(obj) for name, obj in self.objects.items()},
            "objects": {name: _state_of(obj) for name, obj in self.objects.items()},
            "optimized": self._optimizer_layouts(),
            "loose": self._loose(),
            "job.state": self.state,
        } | ({"sync": self.sync.state_dict()} if self.sync else {})

    def check(self, state: Mapping[str, Any]) -> None:
        """Raises CheckpointMismatch unless `state` fits. Reads no tensor's data and changes nothing."""
        _same_keys("job.track()", saved=state["objects"], live=self.objects)
        for name, obj in self.objects.items():
            if state["kinds"][name] != _kind(obj):
                _mismatch(f"{name!r} has the type {state['kinds'][name]} there and {_kind(obj)} here")
            if isinstance(obj, Module):
                _check_module(name, obj, state["objects"][name])
        for name, groups in self._optimizer_layouts().items():
            if state["optimized"][name] != groups:
                _mismatch(f"{name!r} optimizes other parameters, or has them in another order or grouping")
        for key, parameter in self._loose().items():
            _check_parameter(key, saved=state["loose"][key], live=parameter)

    def counterparts(self, state: Mapping[str, Any]) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs tensors of a checked `state` with the live tensors whose sharding they follow."""
        for key, parameter in self._loose().items():
            yield state["loose"][key], parameter
        for name, obj in self.objects.items():
            saved = state["objects"][name]
            if not isinstance(obj, Optimizer):
                yield from _pairs(saved, _state_of(obj))
                continue
            for parameter, entries in _saved_entries(obj, saved):
                for key, value in entries.items():
                    if isinstance(value, Tensor) and key != "step":
                        yield value, parameter
        yield from _pairs(state["job.state"], self.state)

    def load_state_dict(self, state: Mapping[str, Any], *, adopt: bool = False) -> None:
        """Raises CheckpointMismatch. Keeps no reference to the tensors given, unless told to `adopt` them."""
        self.check(state)
        for name, obj in self.objects.items():
            saved = state["objects"][name]
            try:
                if isinstance(obj, Module):
                    _load_module(obj, saved)
                elif isinstance(obj, Optimizer):
                    _load_optimizer(obj, saved if adopt else _clone(saved))
                else:
                    _load_other(name, obj, saved if adopt else _clone(saved))
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, KeyError) as error:
                _mismatch(f"{name}.load_state_dict() raised {type(error).__name__}: {error}")
        with torch.no_grad():
            for key, parameter in self._loose().items():
                parameter.copy_(state["loose"][key])
            _refill(self.state, _clone(state["job.state"]))
        if self.sync:
            saved = state.get("sync", {})
            self.sync.load_state_dict(saved if adopt else _clone(saved))

    def named_parameters(self) -> dict[str, Tensor]:
        """By names that depend neither on wrappers nor on the order of tracking."""
        names = self._names()
        return {names[id(each)]: each for each in self.parameters() if id(each) in names} | {
            f"optimized by {key}": parameter for key, parameter in self._loose().items()
        }

    def _names(self) -> dict[int, str]:
        """The name of each parameter of a module, by its id."""
        names: dict[int, str] = {}
        for name, obj in sorted(self.objects.items()):
            if isinstance(obj, Module):
                plain = _PlainKeys(obj)
                for key, parameter in obj.named_parameters():
                    names.setdefault(id(parameter), f"{name}.{plain(key)}")
        return names

    def _optimizers(self) -> list[tuple[str, Optimizer]]:
        return [(name, obj) for name, obj in sorted(self.objects.items()) if isinstance(obj, Optimizer)]

    def _optimizer_layouts(self) -> dict[str, list[list[str | None]]]:
        """Optimizers number their parameters, so the names show whether the numbers still mean the same."""
        names = self._names()
        return {
            name: [[names.get(id(each)) for each in group["params"]] for group in optimizer.param_groups]
            for name, optimizer in self._optimizers()
        }

    def _loose(self) -> dict[str, Tensor]:
        """Parameters that are trained but belong to no tracked module, such as a learned temperature."""
        owned = {id(parameter) for module in self.modules() for parameter in module.parameters()}
        return {
            f"{name}.{index}": parameter
            for name, optimizer in self._optimizers()
            for index, parameter in enumerate(_parameters_of(optimizer))
            if id(parameter) not in owned
        }


class _PlainKeys:
    """Maps a module's keys to those it would have without torch.compile, DDP or activation checkpointing."""

    def __init__(self, module: Module) -> None:
        self._wrapped = {
            (*self._bare(name), "module")
            for name, part in module.named_modules(remove_duplicate=False)
            if isinstance(part, _PARALLEL_WRAPPERS)
        }

    @staticmethod
    def _bare(key: str) -> tuple[str, ...]:
        return tuple(p for p in key.split(".") if p not in ("", "_orig_mod", "_checkpoint_wrapped_module"))

    def __call__(self, key: str) -> str:
        if not self._wrapped and "_orig_mod" not in key and "_checkpoint_wrapped_module" not in key:
            return key
        parts = self._bare(key)
        return ".".join(part for end, part in enumerate(parts, 1) if parts[:end] not in self._wrapped)


def _kind(obj: object) -> str:
    if isinstance(obj, Module):
        return "Module"
    return type(obj).__name__ if isinstance(obj, Optimizer | LRScheduler) else "object"


def _parameters_of(optimizer: Optimizer) -> list[Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _state_of(obj: Any) -> Any:
    state = obj.state_dict()
    if not isinstance(obj, Module):
        return state
    plain = _PlainKeys(obj)
    renamed: Any = collections.OrderedDict((plain(key), value) for key, value in state.items())
    # A wrapper comes before what it wraps, so the wrapped module's entry is the one that stays.
    renamed._metadata = {plain(key): value for key, value in getattr(state, "_metadata", {}).items()}
    return renamed


def _mismatch(what: str) -> None:
    raise CheckpointMismatch(f"The saved state does not fit this script: {what}. {_START_OVER}")


def _same_keys(owner: str, *, saved: Collection[Any], live: Collection[Any]) -> None:
    def some(keys: list[Any]) -> str:
        return ", ".join(map(repr, keys[:5])) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")

    problems = []
    if unused := [key for key in saved if key not in live]:
        problems.append(f"it holds {some(unused)}, which {owner} does not have")
    if missing := [key for key in live if key not in saved]:
        problems.append(f"it lacks {some(missing)} of {owner}")
    if problems:
        _mismatch("; ".join(problems))


def _check_parameter(name: str, *, saved: Tensor, live: Tensor) -> None:
    if not torch.nn.parameter.is_lazy(live) and (saved.shape, saved.dtype) != (live.shape, live.dtype):
        _mismatch(
            f"{name} is {saved.dtype} {list(saved.shape)} there and {live.dtype} {list(live.shape)} here"
        )


def _check_module(name: str, module: Module, saved: Mapping[str, Any]) -> None:
    live, plain = _state_of(module), _PlainKeys(module)
    _same_keys(repr(name), saved=saved, live=live)
    # Buffers are left to the module, since some resize themselves as they load.
    for key in (plain(key) for key, _ in module.named_parameters()):
        if key in live:
            _check_parameter(f"{name}.{key}", saved=saved[key], live=live[key])


def _load_module(module: Module, saved: Mapping[str, Any]) -> None:
    live, plain = module.state_dict(), _PlainKeys(module)
    renamed: Any = collections.OrderedDict(
        (key, _clone(saved[plain(key)]) if key.endswith("_extra_state") else saved[plain(key)])
        for key in live
    )
    versions = getattr(saved, "_metadata", {})
    renamed._metadata = {key: versions.get(plain(key), {}) for key in getattr(live, "_metadata", {})}
    for key, version in versions.items():
        renamed._metadata.setdefault(key, version)
    module.load_state_dict(renamed)


def _saved_entries(optimizer: Optimizer, saved: Mapping[str, Any]) -> Iterator[tuple[Parameter, Any]]:
    numbers = (number for group in saved.get("param_groups", ()) for number in group["params"])
    for parameter, number in zip(_parameters_of(optimizer), numbers, strict=False):
        if number in saved["state"]:
            yield parameter, saved["state"][number]


def _load_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    optimizer.load_state_dict(saved)
    # That casts all state to its parameter's type, which would round float32 moments of bfloat16 weights.
    for parameter, entries in _saved_entries(optimizer, saved):
        loaded = optimizer.state.get(parameter, {})
        for key, value in entries.items():
            cast = loaded.get(key)
            if isinstance(value, Tensor) and isinstance(cast, Tensor) and cast.dtype != value.dtype:
                loaded[key] = value.to(cast.device)


def _load_other(name: str, obj: Any, saved: Any) -> None:
    keys = list(saved) if isinstance(saved, Mapping) else []
    obj.load_state_dict(saved)
    if keys:
        loaded = obj.state_dict()
        _same_keys(repr(name), saved=keys, live=[key for key in keys if key in loaded])


def _pairs(saved: Any, live: Any) -> Iterator[tuple[Tensor, Tensor]]:
    if isinstance(saved, Tensor) and isinstance(live, Tensor):
        yield saved, live
    elif isinstance(saved, Mapping) and isinstance(live, Mapping):
        for key in saved.keys() & live.keys():
            yield from _pairs(saved[key], live[key])
    elif isinstance(saved, list | tuple) and isinstance(live, list | tuple):
        for pair in zip(saved, live, strict=False):
            yield from _pairs(*pair)


def _clone(state: Any) -> Any:
    tree, tensors = codec.encode(state)
    return codec.decode(tree, [tensor.clone() for tensor in tensors])


def _refill(live: Any, saved: Any) -> Any:
    """Gives `live` the contents of `saved` where it can, so that the script's references to it stay good."""
    if isinstance(live, Tensor) and isinstance(saved, Tensor):
        return saved.to(live.device)
    if type(live) is not type(saved):
        return saved
    if isinstance(live, dict):
        merged = {key: _refill(live.get(key), value) for key, value in saved.items()}
        live.clear()
        for key, value in merged.items():
            live[key] = value
    elif isinstance(live, set):
        live.clear()
        live.update(saved)
    elif isinstance(live, list | collections.deque):
        live.clear()
        live.extend(saved)
    else:
        return saved
    return live
