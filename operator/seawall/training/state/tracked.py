"""The objects that make up a job's state, and how saved state goes back into them."""

import collections
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from seawall.checkpoint.garbage import collection_paused
from seawall.protocol.settings import WORK_DIR
from seawall.training.errors import Misuse
from seawall.training.state import codec, optimizers, tables
from seawall.training.state.changes import LoopChanges
from seawall.training.state.directory import Directory, unpack
from seawall.training.state.objects import (
    PlainKeys,
    check_module,
    check_parameter,
    clone,
    kind_of,
    load_module,
    load_other,
    mismatch,
    require_same_keys,
    state_of,
)

Names = Mapping[int, str]  # the name of each parameter of a module, by its id

_MOST_WRAPPED = 64  # A longer list or dict holds data.
_FRAMEWORK_FILES = "framework"  # the Directory in which release 0.1 kept an adapter's state


class Tracked:
    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.state: dict[Any, Any] = {}  # job.state
        self.tables: tables.Tables = {}  # those of the ShardedEmbedding modules, once the loop is made
        self.sync: Any = None  # the sync strategy, if it has state
        self.settings: dict[str, Any] | None = None  # the record that `hyperparameters.py` describes
        self.left_as_made: list[str] = []  # objects that the latest load had nothing for
        # Fills the tracked objects from a checkpoint that holds only a framework's own files, at this path.
        self.load_framework_files: Callable[[Path], None] | None = None
        self._changes: LoopChanges | None = None
        self._first_groups: dict[str, optimizers.Groups] = {}

    @collection_paused()
    def begin(self) -> None:
        """Notes the objects as the script has made them, before a load or the loop changes them."""
        modules = dict(self._by_plain_name(lambda module: module.named_modules()))
        self._changes = LoopChanges(self.named_parameters(), modules, self.reachable())
        self._first_groups = self._groups()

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

    def submodules(self) -> list[Module]:
        """Returns the tracked modules and all modules inside them, each once."""
        return list(dict.fromkeys(part for module in self.modules() for part in module.modules()))

    def named_modules(self) -> list[tuple[str, Module]]:
        """Returns them under every name that they have, whatever wraps them."""
        found = self._by_plain_name(lambda module: module.named_modules(remove_duplicate=False))
        return [(name.removesuffix("."), module) for name, module in found]

    def fsdp_modules(self) -> list[Module]:
        return [part for part in self.submodules() if hasattr(part, "reshard")]

    def reshard(self) -> None:
        """After a forward pass with no backward pass, FSDP2 still shows whole, plain parameters."""
        for module in self.fsdp_modules():
            module.reshard()  # type: ignore[operator]

    def reachable(self) -> dict[str, Any]:
        """Returns tracked objects, and those with a state that they wrap, which counts as part of theirs."""
        found, seen = dict(self.objects), set(map(id, self.objects.values()))
        for name, obj in self.objects.items():
            for key, value in _wrapped_by(obj):
                if id(value) not in seen:
                    seen.add(id(value))
                    found[f"{name}.{key}"] = value
        return found | {f"{name}.optimizer": table.optimizer for name, table in self.tables.items()}

    def own_optimizers(self) -> list[Optimizer]:
        return [obj for obj in self.objects.values() if isinstance(obj, Optimizer)]

    def reachable_optimizers(self) -> list[Optimizer]:
        return [each for each in self.reachable().values() if isinstance(each, Optimizer)]

    def directories(self) -> list[Directory]:
        return [obj for obj in self.objects.values() if isinstance(obj, Directory)]

    def parameters(self) -> list[Parameter]:
        """Returns those of the modules and then those that only an optimizer has, each once."""
        found = [each for module in self.modules() for each in module.parameters()]
        return list({id(parameter): parameter for parameter in (*found, *self.optimized())}.values())

    def optimized(self) -> list[Parameter]:
        return [each for obj in self.own_optimizers() for each in optimizers.flat(optimizers.groups_of(obj))]

    @property
    def sharded(self) -> bool:
        buffers = (buffer for module in self.modules() for buffer in module.buffers())
        # FSDP2 shows plain parameters between a forward pass and its backward pass.
        return any(map(codec.is_dtensor, (*self.parameters(), *buffers))) or bool(self.fsdp_modules())

    @collection_paused()
    def state_dict(self) -> dict[str, Any]:
        """Returns the whole state, by reference."""
        objects = {name: state_of(obj) for name, obj in self.objects.items()}
        groups, names = self._groups(), self._names()
        state = {
            "kinds": {name: kind_of(obj) for name, obj in self.objects.items()},
            "objects": objects,
            "optimized": _layouts(groups, names),
            "loose": _loose(groups, names),
            "job.state": self.state,
        }
        if self._changes:
            first = _layouts(self._first_groups, names)
            regrouped = {name: layout for name, layout in first.items() if layout != state["optimized"][name]}
            state["changes"] = self._changes.state_dict() | {"first_optimized": regrouped}
        if self.settings:
            state["settings"] = self.settings
        if self.tables:
            state["tables"] = {name: table.state_dict() for name, table in self.tables.items()}
        return state | ({"sync": self.sync.state_dict()} if self.sync else {})

    def check(self, state: Mapping[str, Any]) -> None:
        """Raises CheckpointMismatch unless `state` fits. Reads no tensor's data and changes nothing."""
        if self._holds_only_files(state):
            return
        objects = self._restorable(state)
        require_same_keys("job.track()", saved=state["objects"], live=objects)
        for name, obj in objects.items():
            if state["kinds"][name] != kind_of(obj):
                mismatch(f"{name!r} has the type {state['kinds'][name]} there and {kind_of(obj)} here")
            if isinstance(obj, Module):
                check_module(name, obj, state["objects"][name])
        names = self._names()
        for key, parameter in _loose(self._groups_in(state, names), names).items():
            check_parameter(key, saved=state["loose"][key], live=parameter)
        tables.check(state, self.tables)

    def counterparts(self, state: Mapping[str, Any]) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs tensors of a checked `state` with the live tensors whose sharding they follow."""
        if self._holds_only_files(state):
            return
        groups = self._groups_in(state, names := self._names())
        for key, parameter in _loose(groups, names).items():
            yield state["loose"][key], parameter
        for name, obj in self._restorable(state).items():
            saved = state["objects"][name]
            if not isinstance(obj, Optimizer):
                yield from _pairs(saved, state_of(obj))
                continue
            for parameter, entries in optimizers.saved_entries(groups[name], saved):
                for key, value in entries.items():
                    if isinstance(value, Tensor) and key != "step":
                        yield value, parameter
        yield from _pairs(state["job.state"], self.state)
        for by_name in state.get("sync", {}).values():  # A sync strategy keeps tensors under these names.
            yield from _pairs(by_name, self.named_parameters())

    @collection_paused()
    def load_state_dict(self, state: Mapping[str, Any], *, adopt: bool = False) -> None:
        """Raises CheckpointMismatch. Keeps no reference to the tensors given, unless told to `adopt` them."""
        self.check(state)
        if self.load_framework_files and self._holds_only_files(state):
            with tempfile.TemporaryDirectory(dir=os.environ.get(WORK_DIR)) as scratch:
                unpack(state["objects"][_FRAMEWORK_FILES], Path(scratch))
                self.load_framework_files(Path(scratch))
            self.settings = None
            _refill(self.state, clone(state["job.state"]))
            optimizers.match_layouts(self.reachable_optimizers())
            return
        groups, objects = self._groups_in(state, names := self._names()), self._restorable(state)
        self.settings, self.left_as_made = state.get("settings"), [*(self.objects.keys() - objects.keys())]
        if self._changes:
            self._changes.load_state_dict(state.get("changes", {}))
        for name, obj in objects.items():
            saved = state["objects"][name]
            try:
                if isinstance(obj, Module):
                    load_module(obj, saved)
                elif isinstance(obj, Optimizer):
                    optimizers.load(obj, saved if adopt else clone(saved), groups[name])
                else:
                    load_other(name, obj, saved if adopt else clone(saved))
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, KeyError) as error:
                mismatch(f"{name}.load_state_dict() raised {type(error).__name__}: {error}")
        with torch.no_grad():
            optimizers.match_layouts(self.reachable_optimizers())
            for key, parameter in _loose(groups, names).items():
                parameter.copy_(state["loose"][key])
            _refill(self.state, clone(state["job.state"]))
        for name, table in self.tables.items():
            table.load_state_dict(state["tables"][name])
        if self.sync:
            saved = state.get("sync", {})
            self.sync.load_state_dict(saved if adopt else clone(saved))

    def named_parameters(self) -> dict[str, Tensor]:
        """Returns them by names that depend neither on wrappers nor on the order of tracking."""
        loose = _loose(self._groups(), names := self._names())
        return self._owned(names) | {f"optimized by {key}": parameter for key, parameter in loose.items()}

    def parameter_aliases(self) -> list[list[str]]:
        """Returns all the names of each module's parameter. The first is that of `named_parameters`."""
        names: dict[int, list[str]] = {}
        for name, each in self._by_plain_name(lambda module: module.named_parameters(remove_duplicate=False)):
            names.setdefault(id(each), []).append(name)
        return list(names.values())

    def first_layouts(self) -> dict[str, list[list[str | None]]]:
        """Returns the names of each optimizer's parameters, in the groups that the script made."""
        return _layouts(self._first_groups or self._groups(), self._names())

    def _owned(self, names: Names) -> dict[str, Parameter]:
        return {names[id(each)]: each for each in self.parameters() if id(each) in names}

    def _names(self) -> Names:
        names: dict[int, str] = {}
        for name, parameter in self._by_plain_name(lambda module: module.named_parameters()):
            names.setdefault(id(parameter), name)
        return names

    def _by_plain_name(self, members: Callable[[Module], Any]) -> Iterator[tuple[str, Any]]:
        """Yields the named `members` of each tracked module, under names that no wrapper changes."""
        for name, obj in sorted(self.objects.items()):
            if isinstance(obj, Module):
                plain = PlainKeys(obj)
                yield from ((f"{name}.{plain(key)}", member) for key, member in members(obj))

    def _holds_only_files(self, state: Mapping[str, Any]) -> bool:
        return self.load_framework_files is not None and state["objects"].keys() == {_FRAMEWORK_FILES}

    def _restorable(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """A checkpoint with no record of changes may predate the rule that these two kinds be tracked."""
        optional = (LRScheduler, AveragedModel) if self._changes and "changes" not in state else ()
        items = self.objects.items()
        return {name: obj for name, obj in items if name in state["objects"] or not isinstance(obj, optional)}

    def _groups(self) -> dict[str, optimizers.Groups]:
        items = sorted(self.objects.items())
        return {name: optimizers.groups_of(obj) for name, obj in items if isinstance(obj, Optimizer)}

    def _groups_in(self, state: Mapping[str, Any], names: Names) -> dict[str, optimizers.Groups]:
        """Returns each optimizer's parameters as they were grouped at the save. Raises CheckpointMismatch."""
        groups, named = dict(self._first_groups or self._groups()), dict[str, Parameter]()
        for name, layout in _layouts(groups, names).items():
            saved = state["optimized"][name]
            if saved == layout:
                continue
            named = named or self._owned(names)
            # Without a record of how they began, only groups that were appended can be told from an edit.
            changes = state.get("changes")
            first = changes["first_optimized"].get(name) if changes else saved[: len(layout)]
            loose = collections.deque(each for each in optimizers.flat(groups[name]) if id(each) not in names)
            keys = [key for group in saved for key in group]
            if (
                first != layout
                or keys.count(None) != len(loose)
                or any(key and key not in named for key in keys)
            ):
                mismatch(f"{name!r} optimizes other parameters, or has them in another order or grouping")
            groups[name] = [[named[key] if key else loose.popleft() for key in group] for group in saved]
        return groups


def _layouts(groups: Mapping[str, optimizers.Groups], names: Names) -> dict[str, list[list[str | None]]]:
    """Optimizers number their parameters, so the names show whether the numbers still mean the same."""
    return {name: [[names.get(id(each)) for each in group] for group in its] for name, its in groups.items()}


def _loose(groups: Mapping[str, optimizers.Groups], names: Names) -> dict[str, Tensor]:
    """Parameters that are trained but belong to no tracked module, such as a learned temperature."""
    return {
        f"{name}.{index}": parameter
        for name, its in groups.items()
        for index, parameter in enumerate(optimizers.flat(its))
        if id(parameter) not in names
    }


def _wrapped_by(obj: Any) -> Iterator[tuple[str, Any]]:
    """A scheduler's state leaves its optimizer out, and a plain module's all but its tensors."""
    plain = isinstance(obj, Module) and all(
        getattr(type(obj), method) is getattr(Module, method) for method in ("state_dict", "get_extra_state")
    )
    for key, value in () if plain or isinstance(obj, LRScheduler) else getattr(obj, "__dict__", {}).items():
        items = value.values() if isinstance(value, dict) else value
        inner = itertools.islice(items, _MOST_WRAPPED) if isinstance(value, dict | list | tuple) else ()
        parts = [(f"{key}[{index}]", each) for index, each in enumerate(inner)]
        yield from (pair for pair in ((key, value), *parts) if hasattr(type(pair[1]), "state_dict"))


def _pairs(saved: Any, live: Any) -> Iterator[tuple[Tensor, Tensor]]:
    if isinstance(saved, Tensor) and isinstance(live, Tensor):
        yield saved, live
    elif isinstance(saved, Mapping) and isinstance(live, Mapping):
        for key in saved.keys() & live.keys():
            yield from _pairs(saved[key], live[key])
    elif isinstance(saved, list | tuple) and isinstance(live, list | tuple):
        for pair in zip(saved, live, strict=False):
            yield from _pairs(*pair)


def _refill(live: Any, saved: Any) -> Any:
    """Gives `live` the contents of `saved` where it can, so that the script's references to it stay good."""
    if isinstance(live, Tensor) and isinstance(saved, Tensor):
        return optimizers.laid_out_like(live, saved.to(live.device))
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
