"""Makes the parts of a `StepLoop`, and gives each only what it needs of the agent."""

from typing import Any

from seawall.protocol.control import Restored
from seawall.protocol.local import TrainerAssignment
from seawall.training.health.verifier import Verifier
from seawall.training.loop.backward import Backward
from seawall.training.loop.batches import StepBatches
from seawall.training.loop.boundary import StepBoundary
from seawall.training.loop.process_backward import ProcessBackward
from seawall.training.loop.replica_backward import ReplicaBackward
from seawall.training.loop.screening import Screening
from seawall.training.loop.step_loop import StepLoop
from seawall.training.membership.agent_client import AgentClient
from seawall.training.membership.group import Group
from seawall.training.membership.membership import Membership, StateSource
from seawall.training.mesh.replica import Replica
from seawall.training.output.leader import LeaderOutput
from seawall.training.saving.heal import Healer
from seawall.training.saving.restore import Restorer
from seawall.training.saving.saver import Saver
from seawall.training.saving.snapshots.checkpoints import Checkpoints
from seawall.training.state.local import LocalState
from seawall.training.state.untracked import UntrackedWatch
from seawall.training.sync.strategy import Strategy
from seawall.training.tables.server import ParameterServer


def assemble(
    agent: AgentClient,
    membership: Membership,
    replica: Replica | None,
    state: LocalState,
    sync: Strategy,
    batches: StepBatches | None,
) -> StepLoop:
    """A loop of the script's own has no `batches`."""
    meter, device, settings = membership.meter, membership.device, agent.info.settings
    tables = ParameterServer(state.tracked, agent, membership) if state.tracked.tables else None
    gradients: Backward[Any] | None = None
    screening = Screening(lambda: agent.live_settings.screen_gradients, replica.place.size if replica else 1)
    if batches and replica:
        parallelism = replica.inspect(state.tracked)
        keeps_sums = membership.regroups and sync.exact
        parts = state, batches, meter, device, agent.report, screening
        gradients = ReplicaBackward(*parts, parallelism, replica.all_report, keeps_sums)
    elif batches:
        gradients = ProcessBackward(state, batches, meter, device, agent.report, screening, tables)

    def assignment() -> TrainerAssignment:
        return agent.assignment

    def restore(group: Group) -> Restored | None:
        healer.scratch.release()  # No copy will come after all, and a load needs the memory.
        if tables:
            tables.partitions.prepare_to_load(group)
        return restorer.restore(group)

    state.tracked.begin()
    stage = replica.first_of_stage if replica else None
    checkpoints = Checkpoints(agent.request, state.tracked, stage) if agent.supervised else None
    restorer = Restorer(state, checkpoints, settings.run, assignment, agent.report)
    verifier = Verifier(membership, state, assignment, agent.leave, exact=sync.exact)
    healer = Healer(state, verifier, agent.send, regroups=membership.regroups)
    if membership.regroups and agent.roster.world_size:  # The job is running already.
        healer.expect_a_copy()
    restarts = not membership.replica.regroups
    store, grace_seconds = settings.checkpoint, settings.grace_seconds
    saver = Saver(state, checkpoints, store, assignment, sync.sync_group, meter, restarts, grace_seconds)
    if tables:
        saver.divide_tables = tables.partitions.choose_writers
    output = LeaderOutput(agent, meter, lambda: state.step)
    membership.on_settled.append(output.follow)
    membership.before_script.append(output.await_files)
    sync.attach(membership, state.tracked)
    return StepLoop(
        membership,
        state,
        StateSource(
            lambda: state.step, restore, healer.heal, tables.partitions.settle if tables else lambda _: None
        ),
        sync,
        gradients,
        tables,
        StepBoundary(agent, membership, state, saver, verifier, batches),
        verifier,
        saver,
        output,
        healer,
        UntrackedWatch(state.tracked),
        agent.update_status,
        agent.report,
    )
