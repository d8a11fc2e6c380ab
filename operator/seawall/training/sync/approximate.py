"""What the strategies share whose replicas drift apart: the average, and a vote only now and then.

Between two votes of the whole roster, each sync group steps at its own pace.
"""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from seawall.training import failpoints
from seawall.training.comm.ballots import Ballot
from seawall.training.comm.buckets import BUCKET_BYTES
from seawall.training.comm.process_group import Communicator
from seawall.training.membership.group import Group
from seawall.training.membership.membership import Membership
from seawall.training.state.tracked import Tracked
from seawall.training.sync.strategy import Strategy, SyncBallot
from seawall.training.sync.weights import Weights

VOTE_SECONDS = 4.0  # A notice waits this long for its save, and the shortest is 30 s.
SAMPLED_WEIGHTS = 128  # from which the distance from consensus is estimated


class Approximate(Strategy):
    exact = False

    def attach(self, membership: Membership, tracked: Tracked) -> None:
        self._membership, self._weights = membership, Weights(tracked)
        self._trainable = [each for each in tracked.parameters() if each.requires_grad]
        self._next_vote = self._voted_after = 0
        self._voted_at = -math.inf
        tracked.sync = self

    def state_dict(self) -> dict[str, Any]:
        return {"strategy": type(self).__name__, "trained": sorted(self._weights.trained)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """`state` is empty, or another strategy's, if the job was trained in another way until now."""
        self._weights.trained = set(state.get("trained", ()))

    def before_backward(self, parameters: Iterable[Parameter]) -> None:
        self._weights.include(parameters)

    def votes_after(self, step: int) -> bool:
        return step >= self._next_vote

    def fill(self, ballot: SyncBallot, step: int) -> None:
        self.before_backward(self._trainable)
        steps = steps_to_next_vote(step - self._voted_after, time.monotonic() - self._voted_at)
        ballot.next_vote = step + steps
        if self._membership.current.place.rank:  # One shard of each replica is sample enough.
            return
        ballot.sampled_weights = dict(enumerate(self._weights.sample(SAMPLED_WEIGHTS, offset=step)))
        ballot.sampled_squares = sum(each * each for each in ballot.sampled_weights.values())

    def follow(self, tally: SyncBallot, step: int) -> None:
        self._voted_after, self._voted_at = step, time.monotonic()
        self._next_vote = tally.next_vote or 0
        self._membership.meter.page.consensus_distance = relative_distance(
            list(tally.sampled_weights.values()), tally.sampled_squares, self._replicas(tally)
        )

    @contextlib.contextmanager
    def averaged(self, what: str, *, for_good: bool = False) -> Iterator[None]:
        """A vote follows this step, so that a `job.stop()` after an evaluation takes effect at once."""
        self._next_vote = 0
        mean = self._mean(what)
        own = None if for_good else self._weights.pack(self._membership.device)
        self._weights.unpack(mean)
        del mean
        try:
            yield
        finally:
            if own is not None:
                self._weights.unpack(own)

    def _mean(self, what: str) -> Tensor:
        """Averages all ranks' weights in the roster that finishes the exchange. All get the same bits."""
        sums: list[Tensor] = []

        def attempt(group: Group) -> Ballot:
            sums.clear()
            sums.extend(self._sums([group.everyone]))
            return Ballot()

        count = self._replicas(self._membership.agree(what, attempt))
        return sums[0].div_(count)

    def _replicas(self, tally: Ballot) -> int:
        return tally.voters // self._membership.current.place.size

    def _sums(self, communicators: Sequence[Communicator | None]) -> list[Tensor]:
        """Returns the weights summed over each communicator, in scratch memory. Raises Interrupted."""
        started, sums = time.monotonic(), [self._weights.pack(self._membership.device) for _ in communicators]
        under_way = []
        for communicator, flat in zip(communicators, sums, strict=True):
            if communicator:
                parts = flat.split(BUCKET_BYTES // flat.element_size())
                under_way.append((communicator, [communicator.all_reduce(part) for part in parts]))
        failpoints.reach("weights sent")
        with self._membership.meter.waiting():
            for communicator, works in under_way:
                communicator.wait(works)
        self._membership.meter.communication_seconds += time.monotonic() - started
        return sums


def steps_to_next_vote(steps: int, seconds: float) -> int:
    """Goes by the steps since the last vote. It at most doubles them, as they may have held no exchange."""
    return max(1, int(steps * min(2, VOTE_SECONDS / max(seconds, 1e-9))))


def relative_distance(sums: Sequence[float], squares: float, replicas: int) -> float:
    """Returns the replicas' root-mean-square distance from their mean, over the mean's length.

    `sums` has each coordinate summed over the replicas, and `squares` is the sum of all their squares.
    """
    centre = sum(each * each for each in sums) / replicas
    spread = squares - centre
    if not (math.isfinite(spread) and centre > 0 and spread > 1e-14 * squares):  # The rest is rounding.
        return 0.0
    return min(math.sqrt(spread / centre), 1e9)
