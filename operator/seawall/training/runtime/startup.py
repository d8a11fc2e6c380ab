"""What `join()` sets up in a process: its agent, seed, device, exit report and default process group."""

import os
import sys
from datetime import timedelta
from types import TracebackType

import torch

from seawall.protocol.control import Exit, ExitKind
from seawall.protocol.local import AGENT_SOCKET, ExitReport, TrainerAssignment
from seawall.protocol.terms import Cause, ReplicaLayout
from seawall.training import logs
from seawall.training.comm import nccl
from seawall.training.comm.process_group import Transport
from seawall.training.errors import Corruption, DeviceOutOfMemory, Misuse, NoUsableGpu, SeawallError
from seawall.training.health import integrity
from seawall.training.membership.agent_client import AgentClient, SocketClient
from seawall.training.membership.membership import Membership
from seawall.training.membership.standalone import StandaloneClient
from seawall.training.mesh import shape
from seawall.training.mesh.replica import Replica
from seawall.training.mesh.shape import Dimensions
from seawall.training.progress import ProgressMeter
from seawall.training.runtime import default_group, devices, tracebacks


def start(asked: ReplicaLayout, mesh: Dimensions | None) -> tuple[AgentClient, Membership, Replica | None]:
    """A process that has no default group gets no `Replica`. With a mesh, the agent decides the layout."""
    logs.show()
    in_pod = AGENT_SOCKET in os.environ
    agent = SocketClient(asked, shape.demand(mesh) if mesh else None) if in_pod else StandaloneClient(asked)
    replica = agent.info.layout
    if agent.supervised:
        _report_exceptions(agent)
    elif agent.roster.world_size > 1:
        _share_seed(agent)
    if agent.info.refusal:
        raise Misuse(agent.info.refusal)
    nccl.configure(regroups=replica.regroups and agent.supervised)
    device, backend = devices.choose(agent.info)
    integrity.self_test(device)
    timeout = timedelta(seconds=agent.info.settings.nccl.collective_timeout_seconds)
    meter = ProgressMeter(agent.progress, device)
    transport = Transport(backend, device, agent.info.peer.host, timeout, meter, agent.wake)
    membership = Membership(agent, mesh, transport)
    if not (mesh or replica.lockstep):
        return agent, membership, None
    return agent, membership, Replica(default_group.start(agent, membership, transport), mesh, device)


def _share_seed(agent: AgentClient) -> None:
    """Under torchrun, ranks whose script has not seeded torch go on from the state of rank 0's generator."""
    if agent.assignment.rank == 0:
        agent.put(0, "generator", bytes(torch.get_rng_state().tolist()).hex())
    elif torch.initial_seed() >> 32:  # torch draws 64 bits for itself, and people choose small seeds.
        (state,) = agent.get(0, ["generator"], cancelled=lambda: False)
        torch.set_rng_state(torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8))


def _explain(error: BaseException) -> Exit:
    text, evidence = str(error).strip()[:1500], tracebacks.abridged(error)[-6000:]
    if isinstance(error, SeawallError):
        return Exit(ExitKind.FATAL, f"{type(error).__name__}: {text}", evidence)
    if "Default process group has not been initialized" in text:
        fix = (
            "The script needs a process group. Before anything else, call seawall.join(mesh=...) for a "
            "sharded model, or seawall.join(in_place=False)."
        )
        return Exit(ExitKind.FATAL, f"Misuse: {fix}", evidence)
    if isinstance(error, NoUsableGpu):
        return Exit(ExitKind.FAULT, text, evidence, Cause.HARDWARE, local=True, permanent=True)
    if isinstance(error, Corruption):
        return Exit(ExitKind.FAULT, f"failed a check. {text}", "", Cause.CORRUPTION, local=error.outvoted)
    smaller = error.micro_batch_size if isinstance(error, DeviceOutOfMemory) else None
    message = f"raised {type(error).__name__}: {text[:600]}"
    return Exit(ExitKind.FAULT, message, evidence, micro_batch_size=smaller)


def _report_exceptions(agent: AgentClient) -> None:
    """Has an uncaught exception reach the agent before the process has torn itself down."""
    inner, pid = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        inner(kind, error, frames)
        if os.getpid() == pid:
            agent.script_failed = True
            agent.send(ExitReport(_explain(error)))

    def record_flight(assignment: TrainerAssignment) -> None:
        if assignment.pod.probe and assignment.pod.probe.stacks and torch.cuda.is_initialized():
            print(nccl.flight_record(), end="", file=sys.stderr)

    sys.excepthook = hook
    agent.listeners.append(record_flight)
