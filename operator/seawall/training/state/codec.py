"""Turns a state dict into JSON and tensors, and back. Nothing is ever pickled.

JSON's own values stand for themselves, and anything else becomes an object whose key `$` names its type.
The tree is part of the checkpoint format (docs/checkpoint-format.md).
"""

import base64
import collections
import math
import pathlib
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor

from seawall.checkpoint.format.tensorfile import DTYPES
from seawall.checkpoint.garbage import collection_paused
from seawall.training import torch_compat
from seawall.training.errors import Misuse
from seawall.training.torch_compat import METADATA

Path = tuple[object, ...]

# By safetensors' name. Older releases of torch lack some of the 8-bit floats.
TORCH_DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, dtype.torch_name)
    for code, dtype in DTYPES.items()
    if hasattr(torch, dtype.torch_name)
}
DTYPE_CODES = {dtype: code for code, dtype in TORCH_DTYPES.items()}

_AS_THEY_ARE = frozenset((bool, int, str))
_COLLECTIONS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset", torch.Size: "size"}
_MAPPINGS: dict[type, str] = {
    dict: "dict",
    collections.OrderedDict: "ordered_dict",
    collections.Counter: "counter",
    collections.defaultdict: "default_dict",
}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}
_USE_PLAIN_DATA = "Keep only tensors, NumPy arrays, numbers, strings, bytes and containers of those."


class Unstorable(Misuse, TypeError):
    """The state holds something that a checkpoint cannot."""


@dataclass(frozen=True)
class Encoded:
    tree: Any
    tensors: list[Tensor]
    paths: list[Path]  # where each tensor first appears


def encode(state: object) -> tuple[Any, list[Tensor]]:
    """Returns a JSON-able tree and its tensors, uncopied and each once. Raises Unstorable."""
    encoded = encode_with_paths(state)
    return encoded.tree, encoded.tensors


@collection_paused()
def encode_with_paths(state: object) -> Encoded:
    encoder = _Encoder()
    return Encoded(encoder.node(state, ()), encoder.tensors, encoder.paths)


def is_storable(value: object) -> bool:
    try:
        encode(value)
    except Unstorable:
        return False
    return True


@collection_paused()
def decode(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """Undoes `encode`. The result holds the given tensors themselves, not copies."""
    return _decode(tree, tensors)


def _decode(tree: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(tree, list):
        return [_decode(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    kind = tree.get("$")
    if kind is None:
        return {key: _decode(value, tensors) for key, value in tree.items()}
    if kind == "tensor":
        tensor = tensors[tree["index"]]
        return torch.view_as_complex(tensor.contiguous()) if tree.get("complex") else tensor
    if kind == "sparse":
        indices, values = _decode(tree["items"], tensors)
        if values.is_meta:
            return values.new_empty(tree["shape"])
        return torch.sparse_coo_tensor(
            indices, values, tree["shape"], is_coalesced=True, check_invariants=True
        )
    if kind == "ndarray":
        return _decode_array(tree, tensors[tree["index"]])
    if kind in _MAPPINGS.values():
        return _decode_mapping(tree, tensors)
    if kind not in _DECODERS:
        raise ValueError(f"unknown type {kind!r} in saved state")
    return _DECODERS[kind](tree, _decode(tree.get("items"), tensors))


def tensors_in(value: object, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Yields each tensor of a decoded state with its place, even of an outline that `encode` would refuse."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple | collections.deque | set | frozenset):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, (*path, key))


def is_dtensor(value: object) -> TypeGuard["torch.distributed.tensor.DTensor"]:
    if type(value) is Tensor:
        return False
    # The module takes a second to import, and whoever has a DTensor has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def identity(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for tensors that view the same elements, even empty ones."""
    local = torch_compat.local_part(tensor)
    view = (local.storage_offset(), local.stride(), local.is_conj(), local.is_neg())
    return (torch_compat.storage_id(local), tensor.shape, tensor.dtype, view)


def describe(path: Path) -> str:
    """Returns a place in the tracked state, as its owner would write it."""
    root = "state"
    if len(path) > 1 and path[0] == "objects":
        root, path = f"{path[1]}.state_dict()", path[2:]
    elif path[:1] == ("job.state",):
        root, path = "job.state", path[1:]
    return root + "".join(f"[{key!r}]" for key in path)


def _refuse(path: Path, what: str, fix: str) -> NoReturn:
    raise Unstorable(f"{describe(path)} is {what}, which a checkpoint cannot hold. {fix}")


class _Encoder:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.paths: list[Path] = []
        self._first_at: dict[int, int] = {}  # by address
        self._others: dict[Hashable, int] = {}  # those at an address that is taken, by identity
        self._open: set[int] = set()

    def node(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind is Tensor:  # It is the commonest, and training waits for a save.
            return self._tensor(value, path)
        if value is None or kind in _AS_THEY_ARE:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if kind in _MAPPINGS or kind in _COLLECTIONS or kind in (list, collections.deque):
            if id(value) in self._open:
                _refuse(path, "a container that holds itself", "Remove the cycle.")
            self._open.add(id(value))
            node = self._mapping(value, path) if kind in _MAPPINGS else self._collection(value, path)
            self._open.remove(id(value))
            return node
        numpy = sys.modules.get("numpy")
        if numpy is not None and (kind is numpy.ndarray or isinstance(value, numpy.generic)):
            return self._numpy(value, path, scalar=kind is not numpy.ndarray)
        return self._leaf(value, path)

    def _items(self, values: Iterable[object], path: Path) -> list[Any]:
        return [self.node(item, (*path, index)) for index, item in enumerate(values)]

    def _collection(self, value: Any, path: Path) -> Any:
        # Sets are sorted because their order differs between processes.
        items = self._items(sorted(value, key=repr) if isinstance(value, set | frozenset) else value, path)
        if type(value) is list:
            return items
        if type(value) is collections.deque:
            return {"$": "deque", "items": items, "maxlen": value.maxlen}
        return {"$": _COLLECTIONS[type(value)], "items": items}

    def _mapping(self, value: Any, path: Path) -> Any:
        if type(value) is dict and "$" not in value and all(type(key) is str for key in value):
            return {key: self.node(item, (*path, key)) for key, item in value.items()}
        node: dict[str, Any] = {"$": _MAPPINGS[type(value)], "items": []}
        for key, item in value.items():
            if isinstance(key, Tensor):
                _refuse(path, "a dict with tensors as keys", "Use names or numbers as its keys.")
            node["items"].append([self.node(key, (*path, key)), self.node(item, (*path, key))])
        if hasattr(value, METADATA):
            node["metadata"] = self.node(getattr(value, METADATA), (*path, METADATA))
        if (factory := getattr(value, "default_factory", None)) is not None:
            if factory not in _FACTORIES.values():
                _refuse(path, "a defaultdict with a factory of its own", "Use a plain dict.")
            node["factory"] = factory.__name__
        return node

    def _tensor(self, tensor: Tensor, path: Path) -> Any:
        if tensor.is_sparse:  # SGD's momentum is, for a sparse gradient.
            summed = tensor.detach().coalesce()
            items = self._items((summed.indices(), summed.values()), path)
            return {"$": "sparse", "shape": list(tensor.shape), "items": items}
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        if type(tensor) is not Tensor or tensor.is_meta or not is_dense:
            _check_tensor(tensor, path)
        if tensor.dtype in DTYPE_CODES:
            return {"$": "tensor", "index": self._index(tensor, path)}
        if not tensor.is_complex() or is_dtensor(tensor):
            _refuse(path, f"a tensor of type {tensor.dtype}", "Convert it to a type that safetensors has.")
        pairs = torch.view_as_real(tensor.detach().resolve_conj())
        return {"$": "tensor", "index": self._index(pairs, path), "complex": True}

    def _index(self, tensor: Tensor, path: Path) -> int:
        # Training waits for this. An address costs a tenth of an identity, and few tensors share one.
        new = len(self.tensors)
        index = self._first_at.setdefault(torch_compat.local_part(tensor).data_ptr(), new)
        if index != new and (own := identity(tensor)) != identity(self.tensors[index]):
            index = self._others.setdefault(own, new)
        if index == new:
            self.tensors.append(tensor.detach() if tensor.requires_grad else tensor)
            self.paths.append(path)
        return index

    def _numpy(self, value: Any, path: Path, *, scalar: bool) -> Any:
        if value.dtype.kind in "OVT":
            _refuse(path, f"a NumPy value of type {value.dtype}", "Use an array of numbers, or a list.")
        numpy = sys.modules["numpy"]
        if scalar:
            array = numpy.asarray(value)
            return {"$": "numpy", "dtype": array.dtype.str, "value": _base64(array.tobytes())}
        raw = numpy.require(value, requirements="CW").reshape(-1).view("u1")
        index = self._index(torch.from_numpy(raw), path)
        return {"$": "ndarray", "dtype": value.dtype.str, "shape": list(value.shape), "index": index}

    def _leaf(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in (bytes, bytearray):
            return {"$": kind.__name__, "value": _base64(value)}
        if kind is complex:
            return {"$": "complex", "items": self._items((value.real, value.imag), path)}
        if kind is range:
            return {"$": "range", "items": [value.start, value.stop, value.step]}
        if kind in (torch.dtype, torch.device):
            return {"$": kind.__name__, "value": str(value).removeprefix("torch.")}
        if kind is pathlib.PosixPath:
            return {"$": "path", "value": str(value)}
        fix = "Pass it to job.track() instead." if hasattr(value, "state_dict") else _USE_PLAIN_DATA
        _refuse(path, f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", ""), fix)


def _check_tensor(tensor: Tensor, path: Path) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        _refuse(path, "a lazy parameter with no shape yet", "Run the model once before the loop.")
    if tensor.is_meta:
        _refuse(path, "a tensor on the meta device", "Give the model real storage before the loop.")
    if tensor.layout is not torch.strided or tensor.is_nested:
        _refuse(path, "a compressed sparse or nested tensor", "Keep it dense, or in the COO layout.")
    if is_dtensor(tensor):
        if any(placement.is_partial() for placement in tensor.placements):
            _refuse(path, "a DTensor with a pending reduction", "Redistribute it first.")
    elif type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        _refuse(path, f"a {type(tensor).__name__}", "Have state_dict() return ordinary tensors.")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _decode_mapping(tree: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
    mapping = next(kind for kind, name in _MAPPINGS.items() if name == tree["$"])()
    for key, value in tree["items"]:
        mapping[_decode(key, tensors)] = _decode(value, tensors)
    if "metadata" in tree:
        setattr(mapping, METADATA, _decode(tree["metadata"], tensors))
    if "factory" in tree:
        mapping.default_factory = _FACTORIES[tree["factory"]]
    return mapping


def _decode_array(tree: dict[str, Any], raw: Tensor) -> Any:
    if raw.is_meta:  # It is a checkpoint's outline, read before its data.
        return raw
    import numpy

    data = bytearray(raw.cpu().contiguous().numpy())
    return numpy.frombuffer(data, tree["dtype"]).reshape(tree["shape"])


def _decode_numpy_scalar(tree: dict[str, Any], _: object) -> Any:
    import numpy

    return numpy.frombuffer(base64.b64decode(tree["value"]), tree["dtype"])[0]


def _decode_dtype(tree: dict[str, Any], _: object) -> torch.dtype:
    dtype = vars(torch).get(tree["value"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {tree['value']!r} in saved state")
    return dtype


_DECODERS: dict[str, Callable[[dict[str, Any], Any], Any]] = {
    "float": lambda tree, _: float(tree["value"]),
    "complex": lambda _, items: complex(*items),
    "bytes": lambda tree, _: base64.b64decode(tree["value"]),
    "bytearray": lambda tree, _: bytearray(base64.b64decode(tree["value"])),
    "tuple": lambda _, items: tuple(items),
    "set": lambda _, items: set(items),
    "frozenset": lambda _, items: frozenset(items),
    "deque": lambda tree, items: collections.deque(items, tree["maxlen"]),
    "range": lambda _, items: range(*items),
    "size": lambda _, items: torch.Size(items),
    "device": lambda tree, _: torch.device(tree["value"]),
    "path": lambda tree, _: pathlib.Path(tree["value"]),
    "dtype": _decode_dtype,
    "numpy": _decode_numpy_scalar,
}
