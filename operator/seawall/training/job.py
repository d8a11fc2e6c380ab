"""The library's public surface. It checks what the script passes, and leaves the rest to `StepLoop`."""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from seawall.protocol import local
from seawall.protocol.snapshots import DataPosition
from seawall.protocol.terms import PER_PROCESS, WHOLE_JOB, ReplicaLayout
from seawall.training.comm import process_group
from seawall.training.data import sources, streams
from seawall.training.data.iterables import AnySampler
from seawall.training.data.order import GlobalSampler, derive
from seawall.training.data.prefetch import Workers
from seawall.training.data.shares import ShareLoader
from seawall.training.errors import Interrupted, Misuse, check_counts
from seawall.training.loop import misuse
from seawall.training.loop.assembly import assemble
from seawall.training.loop.batches import StepBatches
from seawall.training.loop.evaluate import Evaluation
from seawall.training.loop.step_loop import StepLoop
from seawall.training.mesh import shape
from seawall.training.runtime import startup
from seawall.training.state import sharding
from seawall.training.state.local import LocalState
from seawall.training.state.tracked import Tracked
from seawall.training.step import Step, iterate
from seawall.training.sync.strategy import AllReduce, Strategy
from seawall.training.tables.adoption import adopt_tables

_joined: list["Job"] = []


def join(*, mesh: Mapping[str, int] | None = None, in_place: bool = True) -> "Job":
    """Joins the job that this process belongs to. It works under plain `python` and under torchrun too.

    By default each process holds the whole model, and survives changes of roster. For a sharded model,
    `mesh` gives the shape of one replica, such as `{"dp": -1, "tp": 2}`, which the default process group and
    `job.mesh` then span. With `in_place=False` the default group spans the job, and a change of roster
    restarts the script from saved state.
    """
    if mesh is not None and not in_place:
        raise Misuse(
            "seawall.join() takes mesh or in_place=False, and not both. Leave in_place out: without "
            "spec.workers.perReplica, the mesh spans all workers."
        )
    asked = (PER_PROCESS, None) if in_place else (WHOLE_JOB, None)
    arguments = asked if mesh is None else (WHOLE_JOB, shape.parse(mesh))
    if not _joined:
        _joined.append(Job(*arguments))
    only_asks_for_the_job = _joined[0].mesh_is_the_adapters and arguments == (PER_PROCESS, None)
    if _joined[0].arguments != arguments and not only_asks_for_the_job:
        raise Misuse(
            "seawall.join() was called again with another in_place or mesh. Call it once, and pass the "
            "job on."
        )
    return _joined[0]


def current_job(mesh: Mapping[str, int] | None = None) -> "Job":
    """Returns the job that the script has joined, with whichever arguments, or else joins it."""
    if not _joined:
        join(mesh=mesh).mesh_is_the_adapters = mesh is not None
    return _joined[0]


class Job:
    """What `seawall.join()` returns. What the manual does not list is for the adapters, and may change."""

    def __init__(self, layout: ReplicaLayout, mesh: shape.Dimensions | None) -> None:
        self.arguments = layout, mesh
        self.mesh_is_the_adapters = False  # The script does not know it, so a plain `join()` finds this job.
        self._agent, self._membership, self.replica = startup.start(layout, mesh)
        self.layout, self.device = self._membership.replica, self._membership.device
        self.meter = self._membership.meter
        self.local_rank = self._agent.info.local_rank
        self.local_world_size = self._agent.info.local_world_size
        self.supervised = self._agent.supervised  # It runs in a pod, and so has checkpoints and recovery.
        self.tracked = Tracked()
        self.loop: StepLoop | None = None
        self._stop_wanted = False  # before there is a loop
        self._own_order: GlobalSampler | None = None  # that of `loader`
        self._iterators: weakref.WeakSet[Generator[Step, None, None]] = weakref.WeakSet()
        atexit.register(self._close, os.getpid())

    def _close(self, pid: int) -> None:
        """Process groups must be gone before the interpreter is, even if the script kept its iterator."""
        if os.getpid() == pid:
            for iterator in list(self._iterators):
                iterator.close()
            # A loop of the script's own may never have called finish(). Writing a Directory takes all ranks.
            if self.loop and not self.tracked.directories():
                self.loop.leave_early(stepped=False)
            if self.loop and self.loop.tables:
                self.loop.tables.close()
            self._membership.close_group()
            process_group.await_disposals()

    @property
    def rank(self) -> int:
        """Like `world_size` and `is_leader`, it can change between steps and inside `step.backward`."""
        return self._membership.rank

    @property
    def world_size(self) -> int:
        return self._membership.size

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def mesh(self) -> DeviceMesh:
        """It spans this process's replica."""
        if not (self.replica and self.replica.mesh is not None):
            raise Misuse('job.mesh needs a shape. Call seawall.join(mesh={"dp": -1}), for instance.')
        return self.replica.mesh

    @property
    def lockstep(self) -> bool:
        """The script has a default process group, whose ranks must all make the same passes."""
        return self.replica is not None

    @property
    def state(self) -> dict[Any, Any]:
        """Loop variables, such as the best loss so far, that are saved and restored with the model."""
        return self.tracked.state

    @property
    def active_loop(self) -> StepLoop | None:
        return self.loop if self.loop and self.loop.active else None

    @property
    def known_position(self) -> DataPosition | None:
        """Before the loop, this is the order of the data that the run has had so far, unless it is new."""
        return self._agent.assignment.pod.data or self._agent.assignment.saves.inherited

    @property
    def max_world_size(self) -> int:
        most = self._agent.assignment.pod.max_workers * self.local_world_size
        return most if self.supervised else self.world_size

    @functools.cached_property
    def run_id(self) -> str:
        """The same in every process and after every resume, for an experiment tracker."""
        settings = self._agent.info.settings
        if not self.supervised:
            launch = os.environ.get("TORCHELASTIC_RUN_ID"), os.environ.get("MASTER_PORT")
            identity: tuple[object, ...] = (*launch, Path.cwd()) if launch[0] else (os.urandom(8),)
        else:
            identity = (settings.checkpoint.uri if settings.checkpoint else settings.job_uid,)
        return f"{derive(*identity):016x}"

    @functools.cached_property
    def output_dir(self) -> Path:
        """What the leader writes here is synced with each save, and uploaded before the job succeeds."""
        if refusal := self._agent.info.output_refusal:
            raise Misuse(refusal)
        path = Path(os.environ.get(local.OUTPUT_DIR, "output"))
        path.mkdir(parents=True, exist_ok=True)
        return path

    def track(self, **objects: Any) -> None:
        """Makes anything with `state_dict()` and `load_state_dict()` part of the job's state."""
        if self.loop:
            raise Misuse(
                "job.track() was called after the state was restored. Track everything before the loop."
            )
        for name, obj in objects.items():
            if not self.lockstep:
                misuse.check_needs_no_process_group(name, obj)
            self.tracked.add(name, obj)

    def steps(
        self,
        dataset: Any,
        *,
        batch_size: int,
        epochs: int | None = None,
        max_steps: int | None = None,
        micro_batch_size: int | None = None,
        group_size: int | None = None,
        shuffle: bool = True,
        sampler: Iterable[int] | None = None,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        prefetch_factor: int | None = None,
        multiprocessing_context: Any = None,
        sync: Strategy | None = None,
        one_vote: bool = False,
    ) -> Iterator[Step]:
        """Restores the tracked state, and yields the steps that are left. `batch_size` is the global batch.

        The loop ends after `epochs` or `max_steps`, whichever comes first, or at `job.stop()`. `sync` says
        how the workers agree: `seawall.AllReduce()` by default, or `Hierarchical`, `DiLoCo` or `Gossip`.
        `one_vote` promises that after `step.backward`, all ranks call `job.stop()` and `job.save()` alike.
        """
        check_counts({"batch_size": batch_size}, optional=False)
        check_counts({"micro_batch_size": micro_batch_size, "group_size": group_size})
        check_counts({"epochs": epochs, "max_steps": max_steps}, least=0)
        check_counts({"num_workers": num_workers, "seed": seed}, least=0)
        self.tracked.reshard()
        misuse.check_sync(sync, lockstep=self.lockstep, has_mesh=self._membership.mesh is not None)
        misuse.check_tracked(self.tracked, self.device)
        if not self._membership.mesh:
            sharding.check_data_parallel(self.tracked, self.world_size, "job.steps")
        workers = Workers(num_workers, worker_init_fn, prefetch_factor, multiprocessing_context)
        options = streams.DataOptions(int(batch_size), bool(shuffle), int(seed), bool(drop_last), workers)
        items, workers = sources.open_data(dataset, options, sampler, collate_fn, epochs is not None)
        state = self._new_state(items.order, exact=sync is None or sync.exact)
        state.micro_batch_size = micro_batch_size and int(micro_batch_size)
        batches = StepBatches(items, workers, state, self.meter, self.device, epochs, max_steps, group_size)
        loop = self._new_loop(state, sync or AllReduce(), batches)
        loop.one_vote = bool(one_vote)
        self._iterators.add(iterator := iterate(loop))
        return iterator

    def _new_state(self, order: AnySampler | None, *, exact: bool = True) -> LocalState:
        if self.loop:
            raise Misuse(
                "A job has one loop: job.steps() or job.restore() was called before. Pass epochs= to "
                "job.steps(), and switch between phases by step.number."
            )
        adopt_tables(self.tracked, lockstep=self.lockstep, exact=exact)
        sharding.check_storable(self.tracked)
        settings = self._agent.info.settings.checkpoint
        accepts_other_data = bool(settings and settings.accept_data_change)
        state = LocalState(self.tracked, order, accepts_other_data=accepts_other_data)
        state.sharded |= self._membership.mesh is not None  # A pipeline's stages may hold no DTensor.
        return state

    def _new_loop(self, state: LocalState, sync: Strategy, batches: StepBatches | None) -> StepLoop:
        self.loop = assemble(self._agent, self._membership, self.replica, state, sync, batches)
        self.loop.stop_wanted = self._stop_wanted
        return self.loop

    def evaluate(
        self, dataset: Any, fn: Callable[[Any], Any], batch_size: int = 256, collate_fn: Any = None
    ) -> Any:
        """Returns the mean of `fn` over `dataset`. `fn` returns its batch's mean: a number or a dict of them.

        It runs without gradients and with tracked modules in evaluation mode. Inside the loop every rank
        must call it, and they share the work; before or after the loop each caller does all of it.
        """
        evaluation = Evaluation(dataset, fn, batch_size, collate_fn, self.device)
        return evaluation.run(self.tracked, self.active_loop, self.meter, self.replica)

    def stop(self) -> None:
        """Ends the loop on all ranks after the present step. A job that is resumed stays stopped."""
        self._stop_wanted = True
        if self.loop:
            self.loop.stop_wanted = True

    def save(self, tag: str | None = None) -> None:
        """Has a checkpoint made after the present step. It is enough that one rank calls it.

        The next step begins once that is in the store. One with a `tag` is kept until the tag is saved again.
        Outside a cluster nothing is saved.
        """
        misuse.check_tag(tag)
        if (loop := self.active_loop) is None:
            raise Misuse("job.save() works only inside the loop. The last step is always saved.")
        if self.supervised and not self._agent.info.settings.checkpoint:
            raise Misuse("job.save() needs a store, and the job has none. Set spec.checkpoint.uri.")
        if self.supervised:
            loop.ask_for_save(() if tag is None else (str(tag),))

    def busy(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Excuses up to `seconds` of other work, which would otherwise look like a hang."""
        return self.meter.busy(seconds)

    # A loop of the script's own.

    def loader(
        self,
        dataset: Any,
        *,
        batch_size: int,
        micro_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
    ) -> ShareLoader:
        """Yields this rank's micro-batches, from the restored step on.

        `batch_size` is the global batch. Ranks get equal shares of whole batches, so from now on the job
        uses only sizes that divide it.
        """
        self._check_own_loop("job.loader")
        check_counts({"batch_size": batch_size}, optional=False)
        check_counts({"micro_batch_size": micro_batch_size})
        check_counts({"num_workers": num_workers, "seed": seed}, least=0, optional=False)
        options = streams.DataOptions(int(batch_size), bool(shuffle), int(seed), True, Workers(num_workers))
        dataset, order = streams.arrange(dataset, "job.loader", options)
        if not order.steps_per_epoch:
            raise Misuse(f"The dataset's {order.length} samples make no batch of {batch_size}. Lower it.")
        if self._own_order not in (None, order):
            raise Misuse("job.loader() is for the one training set. Load other data with a DataLoader.")
        sharding.check_data_parallel(self.tracked, self.world_size, "job.loader")
        self._require_equal_shares(order.batch_size)
        self._own_order = order
        if self.loop:
            self.loop.state.follow(order)
        return ShareLoader(
            dataset,
            order,
            rank=self.rank,
            world_size=self.world_size,
            micro_batch_size=micro_batch_size,
            collate_fn=collate_fn,
            num_workers=num_workers,
            device=self.device,
            meter=self.meter,
            steps_done=lambda: self.loop.state.step if self.loop else 0,
        )

    def _require_equal_shares(self, batch_size: int) -> None:
        """The coordinator learns of the batch only now, so a job's first roster may have to be given up."""
        self._agent.update_status(batch_size=batch_size)
        if batch_size % self.world_size:
            problem = f"{self.world_size} ranks cannot share a global batch of {batch_size} equally"
            if not self.supervised:
                raise Misuse(f"{problem}. Change one of the two.")
            self._membership.give_up(self._membership.current, Interrupted(problem))

    def restore(self, *, total_steps: int | None = None) -> int:
        """Restores the tracked state, and returns the steps done."""
        self._check_own_loop("job.restore")
        loop = self._new_loop(self._new_state(self._own_order), AllReduce(), None)
        if self._own_order:
            sharding.check_data_parallel(self.tracked, self.world_size, "job.loader")
        loop.enter(total_steps)
        if str(seed := torch.initial_seed()) == os.environ.get(local.SEED):
            # The script has not seeded torch. Its ranks have started alike, and must not all drop out alike.
            torch.manual_seed(derive(seed, self.rank, loop.state.step))
        _begin_or_close(loop)
        return loop.state.step

    def step_done(self, loss: float | None = None) -> bool:
        """Call it on every rank after each optimizer step. Returns False once the job has been stopped.

        The state may be saved here, and the process ends here if the roster changes.
        """
        if self.loop is None or self.layout.regroups:
            raise Misuse("job.step_done() belongs after job.restore(), with seawall.join(in_place=False).")
        if self.loop.active:
            self.loop.note_loss(loss, self._own_order.batch_size // self.world_size if self._own_order else 0)
            self.loop.end_step()
            _begin_or_close(self.loop)
        return self.loop.active

    def finish(self) -> None:
        """Call it on every rank after a loop of the script's own, to write the final checkpoint."""
        if loop := self.active_loop:
            loop.end_wanted = True
            _begin_or_close(loop)

    def _check_own_loop(self, caller: str) -> None:
        """A step that the script computes by itself cannot be finished after a loss."""
        if self._membership.mesh:
            raise Misuse(f"{caller}() needs seawall.join(in_place=False). With a mesh, use job.steps().")
        if self.layout.regroups:
            raise Misuse(f"{caller}() needs seawall.join(in_place=False). Otherwise use job.steps().")


def _begin_or_close(loop: StepLoop) -> None:
    if not loop.begin_step():
        loop.close(released=True)
