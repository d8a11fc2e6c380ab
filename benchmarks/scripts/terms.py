"""What the harness and the scripts agree on. It imports no torch."""

from dataclasses import dataclass, field

LOOPBACK = "127.0.0.1"
# Workers sleep for their samples, so that four of them have known speeds on any number of cores.
STRAGGLER_SECONDS_PER_SAMPLE = (0.01, 0.01, 0.03, 0.01)
STRAGGLER_BATCH_SIZE = 203
WORKERS = 4
REPLICA_RANKS = 2  # of a sharded replica
LAYERS = 5
BATCH_SIZE = 96
WIDTH = 1000
SHORT_WIDTH = 128
CHECKPOINT_EVERY_STEPS = 5
IN_ORDER = "in-order"  # the argument that has Seawall's scripts take the same batches as the peers'

TORCHFT_LIGHTHOUSE = {
    "min_replicas": WORKERS - 1,
    "quorum_tick_ms": 10,
    "heartbeat_timeout_ms": 100,
    "join_timeout_ms": 2000,
}
TORCHFT_HEARTBEAT_SECONDS = 0.025
TORCHFT_COLLECTIVE_SECONDS = 0.4


@dataclass(frozen=True)
class Order:
    """Train until step `until` has finished, or until `count` steps have finished with `size` workers."""

    until: int | None = None
    size: int | None = None
    count: int = 0
    batched: bool = False  # report only at the end, so that the harness sleeps meanwhile
    one_vote: bool = False  # as with `job.steps(one_vote=True)`
    open_ended: bool = False  # instead, train until the next order comes
    export: str | None = None  # instead, write the weights to this file
    fault_step: int | None = None  # in this step, send `signal` to `companions` and then to oneself
    signal: int = 0
    save_every: int = 0  # steps, for a script whose interval the harness chooses
    companions: list[int] = field(default_factory=list)
