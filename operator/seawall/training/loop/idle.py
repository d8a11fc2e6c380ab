"""Keeps parameters that require a gradient and never get one, such as an EMA copy's, out of the sums.

Those that no rank has used in the loop's first step are *idle*, and get no room in the buckets. Ranks that
sum together must agree on them. So the set follows from tallies alone, and a joiner takes it from a vote.
"""

from collections.abc import Sequence
from itertools import compress

from torch.nn import Parameter

from seawall.training.comm.buckets import negated, to_bits, to_flags
from seawall.training.state.tracked import Tracked


class IdleParameters:
    def __init__(self, tracked: Tracked) -> None:
        self._tracked, self._all = tracked, list(map(id, tracked.parameters()))
        self.ids: frozenset[int] = frozenset()
        self._settled = False
        self._used, self._unused = set[int](), set[int]()  # in the calls of the first step

    def note(self, parameters: Sequence[Parameter], used: int) -> None:
        """`used` is from a call's last tally, and has a bit for each of `parameters`."""
        if not self._settled:
            flags = to_flags(used, len(parameters))
            self._used.update(map(id, compress(parameters, flags)))
            self._unused.update(map(id, compress(parameters, negated(flags))))

    def end_step(self) -> None:
        if not self._settled and (self._used or self._unused):
            self.ids, self._settled = frozenset(self._unused - self._used), True

    def wake(self, parameters: Sequence[Parameter], used: int) -> None:
        """Each waking costs a retry. So once one that is being trained wakes, all that are trained do."""
        woken = self.ids.intersection(map(id, compress(parameters, to_flags(used, len(parameters)))))
        trained = set(map(id, self._tracked.optimized())) or self.ids
        self.ids -= woken if woken.isdisjoint(trained) else woken | trained

    def describe(self) -> str | None:
        """Returns None until the first step has ended."""
        return f"{to_bits(bytes(map(self.ids.__contains__, self._all))):x}" if self._settled else None

    def adopt(self, description: str) -> None:
        self.ids = frozenset(compress(self._all, to_flags(int(description, 16), len(self._all))))
        self._settled = True
