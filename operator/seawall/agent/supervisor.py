"""Keeps a pod's trainers in line with the assignment that the coordinator gives it."""

import asyncio
import contextlib
import itertools
import logging
import signal
import socket
import struct
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from seawall.agent import decide, layouts, notices, pings
from seawall.agent.checkpointing.log_shipper import LogShipper
from seawall.agent.checkpointing.output.restore import OutputPlace
from seawall.agent.checkpointing.publisher import Publisher
from seawall.agent.checkpointing.service import CheckpointService
from seawall.agent.command import parse
from seawall.agent.command.accelerate_launch import PARSER_ENV, AccelerateLaunch
from seawall.agent.command.code import BadCode, install_code
from seawall.agent.command.forecast import Forecast
from seawall.agent.coordinator_client import CoordinatorClient
from seawall.agent.pod import FORK_SERVER, Pod, rank_environment, shared_environment
from seawall.agent.process import transcript
from seawall.agent.process.exits import MemoryWatch
from seawall.agent.process.launcher import Launcher
from seawall.agent.process.output import Output
from seawall.agent.process.trainer import Trainer
from seawall.agent.process.wrapper import SetUpFailed, Wrapper
from seawall.agent.redaction import Redactor
from seawall.checkpoint.stores.concurrency import BackgroundTasks
from seawall.protocol import control, local, wire
from seawall.protocol.control import Exit, ExitKind, PodAssignment, Roster, Stage, TrainerStatus
from seawall.protocol.limits import DRAIN_SECONDS
from seawall.protocol.terms import PLAIN, MeshShape, ReplicaLayout

STACK_CHARACTERS = 12_000
_NO_COMMAND = parse.Command(("false",))

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, pod: Pod, words: Sequence[str]) -> None:
        self._pod, self._ids = pod, itertools.count(1)
        self._assignment = PodAssignment()
        self._notice: str | None = None
        self._joined_as: ReplicaLayout | None = None
        self._mesh: MeshShape | None = None
        self._tasks = BackgroundTasks(self._fail)
        self._ended: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._started = self._draining = self._node_doomed = False
        self._refusal: Exit | None = None
        self._words, self._wrapper = words, Wrapper()
        self._plain = False  # known to use no library
        with contextlib.suppress(OSError):  # the script meets the error itself, if it writes there
            pod.output_dir.mkdir(parents=True, exist_ok=True)
        self._trainers: list[Trainer] = []  # none until the command is known
        self._served: list[int] = []  # the latest roster that each local rank has had a process for
        self._master_port = _free_port(pod.host)
        self._ping_port = 0
        self._memory = MemoryWatch(pod.shm_dir)
        self._launcher = Launcher(_NO_COMMAND, {}, self._reconcile)
        self._coordinator = CoordinatorClient(
            pod, heartbeat=self._heartbeat, on_message=self._hear_coordinator, on_loss=self._reconcile
        )
        self._checkpoints = CheckpointService(
            pod.settings,
            host=pod.host,
            shm_dir=pod.shm_dir,
            cache_dir=pod.cache_dir,
            secret=pod.secret,
            memory_limit_bytes=pod.memory_limit_bytes,
            output_place=OutputPlace.of(pod.output_dir, pod.work_dir),
            on_change=self._reconcile,
        )
        self._publisher = Publisher(pod, self._checkpoints, self._wrapper, lambda: self._assignment)
        self._redactor = Redactor(pod.secret, pod.secret_variables)
        self._logs = LogShipper(transcript.CONTAINER, pod.settings.job_uid, pod.name, self._redactor)

    async def run(self) -> int:
        """Returns the container's exit status."""
        pod, loop = self._pod, asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._take_notice, number.name)
        self._tasks.spawn(self._take_command())
        with local.socket_address(pod.socket_file) as address:
            trainers = await asyncio.start_unix_server(self._serve_trainer, address)
        pinged = await pings.serve(pod.host, pod.name)
        self._ping_port = pinged.sockets[0].getsockname()[1]
        self._checkpoints.observe(self._assignment)
        await self._checkpoints.start()
        if pod.settings.checkpoint:
            self._logs.start(self._checkpoints.opened_store)
        self._tasks.spawn(self._coordinator.run())
        if pod.settings.cloud_notices:
            self._tasks.spawn(self._watch_cloud(pod.settings.cloud_notices))
        self._started = True
        self._reconcile()
        with contextlib.closing(trainers), contextlib.closing(pinged):
            status = await self._ended
        self._wrapper.stop()
        for trainer in self._trainers:
            trainer.remove()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                await self._checkpoints.close()
        await self._logs.close()
        return status

    async def _take_command(self) -> None:
        """The worker is not warm, and so gets no rank, while a shell script sets the pod up."""
        pod, parsed = self._pod, _NO_COMMAND
        try:
            opened, send = lambda: self._checkpoints.state.opened, self._coordinator.send
            await install_code(pod.settings, pod.secret, pod.work_dir, keys_work=opened, report=send)
            words, pod = await self._wrapper.set_up(self._words, pod, self._launcher)
            parsed, pod = await self._translate(words, pod)
            parse.check_script(parsed)
            pod.restart_args.check(parsed)
        except (BadCode, parse.BadCommand) as error:
            log.error("%s", error)
            self._refusal = Exit(ExitKind.FATAL, f"{type(error).__name__}: {error}")
        except SetUpFailed as error:
            log.error("%s", error)
            self._end(error.status)
            return
        forecast, shared = Forecast(parsed), pod.env.get(FORK_SERVER)
        processes = pod.settings.processes or parsed.processes or pod.settings.gpus or 1
        self._plain = not forecast.joins
        self._refusal = self._refusal or self._publisher.refusal([*self._words, *parsed.words], forecast)
        self._launcher.aim(parsed, shared_environment(pod, processes))
        if shared != "0" and parsed.python_arguments:
            address = Path(shared or pod.work_dir / "fork.sock")
            self._launcher.use_fork_server(address, own=not shared, preload=forecast.frameworks)
        self._trainers = [self._new_trainer(local_rank) for local_rank in range(processes)]
        self._served = [0] * processes
        self._reconcile()

    async def _translate(self, words: Sequence[str], pod: Pod) -> tuple[parse.Command, Pod]:
        """One trainer's command, and the pod with any variables that its launcher would have set."""
        if not words or parse.accelerate_arguments(words) is None:
            return parse.parse(words, python=sys.executable, gpus=pod.settings.gpus, env=pod.env), pod
        launch = AccelerateLaunch(words, pod.work_dir, python=sys.executable, env=pod.env)
        self._launcher.aim(launch.ask(in_image=True), shared_environment(pod, 1))
        parser = await self._launcher.start(PARSER_ENV, output := Output())
        if status := await parser.ended:
            await output.tail()
            raise SetUpFailed(status, "accelerate's parser")
        parsed, env = launch.translate(pod.settings)
        return parsed, replace(pod, env={**pod.env, **env})

    def _fail(self, error: BaseException) -> None:
        """An agent that has lost one of its parts ends, and so is replaced, rather than limp on."""
        log.error("The agent failed.", exc_info=error)
        self._end(1)

    def _end(self, status: int) -> None:
        if not self._ended.done():
            self._ended.set_result(status)

    @property
    def _layout(self) -> ReplicaLayout | None:
        """It is None while a script that imports the library has not joined yet."""
        told = self._assignment.layout
        return self._joined_as or (told if told.joins or self._plain else None)

    def _new_trainer(self, local_rank: int) -> Trainer:
        trainer = Trainer(next(self._ids), local_rank, self._pod, self._reconcile, self._publisher.finish)
        trainer.exit = self._refusal
        return trainer

    def _heartbeat(self) -> control.Heartbeat:
        beats = tuple(each.progress() for each in self._trainers if each.writer)
        return control.Heartbeat(beats, self._memory.is_short())

    # What comes in.

    def _take_notice(self, reason: str) -> None:
        if not self._notice:
            log.info("Leaving the job: %s.", reason)
            self._notice = reason
            self._reconcile()

    async def _watch_cloud(self, cloud: str) -> None:
        def report(text: str) -> None:
            self._coordinator.send(control.EventReport("CloudNoticesUnreadable", text, warning=True))

        url = self._pod.settings.cloud_notices_url
        notice = await notices.wait_for_notice(cloud, url, on_trouble=report)
        self._node_doomed = True
        self._take_notice(notice)
        self._reconcile()  # in case it had a notice already

    def _hear_coordinator(self, message: object) -> None:
        if isinstance(message, control.Put):
            for trainer in self._trainers:
                trainer.send(message)
        elif isinstance(message, PodAssignment):
            before, known = self._assignment, self._assignment.roster
            newer = known is None or (message.roster and message.roster.number > known.number)
            # Roster numbers only rise, whatever a coordinator that has just taken over may say.
            self._assignment = message if newer else replace(message, roster=known)
            self._checkpoints.observe(self._assignment)
            if message.probe and message.probe != before.probe:
                self._tasks.spawn(self._answer_probe(message.probe))
            if message.exit_status is not None:
                self._end(message.exit_status)
            if message.notice:
                self._take_notice(message.notice)
            self._reconcile()

    async def _answer_probe(self, probe: control.ProbeRequest) -> None:
        patience = self._assignment.settings.worker_timeout_seconds * 0.6
        targets = [target for target in probe.targets if target.pod != self._pod.name]
        answers, stacks = await asyncio.gather(
            asyncio.gather(*(pings.reaches(target, timeout_seconds=patience) for target in targets)),
            asyncio.gather(*(trainer.stacks() for trainer in self._trainers if probe.stacks)),
        )
        for local_rank, text in enumerate(stacks):
            log.warning("No step has finished for too long. Stacks of local rank %d:\n%s", local_rank, text)
        reached = tuple(target.pod for target, answered in zip(targets, answers, strict=True) if answered)
        unreached = tuple(target.pod for target in targets if target.pod not in reached)
        room = min(STACK_CHARACTERS, wire.REMOTE_LIMIT_BYTES // 3 // max(1, len(self._trainers)))
        shortened = tuple(text[-room:] for text in stacks)
        self._coordinator.send(control.ProbeReply(probe.number, reached, unreached, shortened))

    async def _serve_trainer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
            join = await wire.receive(reader, limit_bytes=wire.LOCAL_LIMIT_BYTES)
            if not isinstance(join, local.Join):
                return
            trainer = next((each for each in self._trainers if each.id == join.trainer), None)
            if trainer is None or trainer.writer:
                return
            self._answer_join(trainer, join, writer)
            try:
                while True:
                    message = await wire.receive(reader, limit_bytes=wire.LOCAL_LIMIT_BYTES)
                    self._hear_trainer(trainer, message)
            finally:
                trainer.hung_up.set()
                if trainer.status.leader and self._checkpoints.output:
                    self._checkpoints.output.leader_ended()

    def _answer_join(self, trainer: Trainer, join: local.Join, writer: asyncio.StreamWriter) -> None:
        credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        trainer.joined(writer, pid=struct.unpack("3i", credentials)[0])
        settings, processes = self._pod.settings, len(self._trainers)
        self._joined_as, self._mesh = layouts.layout_for(join, settings, processes), join.mesh
        if not trainer.seeded:
            trainer.stop("the script joins and needs the job's seed. Import seawall at its top level")
        trainer.send(
            local.JoinReply(
                settings=settings,
                pod=self._pod.name,
                node=self._pod.node,
                peer=self._checkpoints.peer,
                local_rank=trainer.local_rank,
                local_world_size=processes,
                progress_file=str(trainer.progress_file),
                stacks_file=str(trainer.stacks_file),
                output_refusal=self._pod.output_refusal,
                layout=self._joined_as,
                refusal=layouts.refusal(join.mesh, settings, processes),
            )
        )
        self._reconcile()

    def _hear_trainer(self, trainer: Trainer, message: object) -> None:
        match message:
            case TrainerStatus():
                trainer.status = message
                self._reconcile()
            case local.LeaderAddress():
                self._checkpoints.check_peers([message.peer])
            case local.ExitReport():
                trainer.hear_exit_report(message.exit)
                self._reconcile()
            case control.Put() | control.Get():
                self._coordinator.send(message)
            case control.IncidentReport() | control.EventReport():
                self._coordinator.send(replace(message, message=self._redactor.text(message.message)))
            case _:
                self._tasks.spawn(self._ask_checkpoints(trainer, message))

    async def _ask_checkpoints(self, trainer: Trainer, request: object) -> None:
        reply = await self._checkpoints.handle(request)
        self._reconcile()  # so that the trainer knows of the upload that its request began
        trainer.send(reply)

    # What follows from it.

    def _reconcile(self) -> None:
        if not self._started or self._ended.done():
            return
        roster = self._assignment.roster
        self._logs.observe(self._assignment, has_leader=any(each.status.leader for each in self._trainers))
        if roster and roster.layout != self._layout:
            roster = None  # it was made before the script was known to join
        for local_rank in range(len(self._trainers)):
            self._stop_if_due(self._trainers[local_rank], roster)
            trainer = self._trainers[local_rank]
            trainer.replica = decide.place_in(self._assignment.replica, local_rank, trainer.state)
            rank = self._assign(trainer, roster) if roster else None
            if trainer.status.stage is Stage.IDLE and not trainer.exit and not self._notice:
                self._start(trainer, roster, rank)
            if self._assignment.roster:  # a trainer takes its place from the first thing that it is told
                noticed, connected = self._notice is not None, self._coordinator.connected
                saves, replica = self._checkpoints.state, trainer.replica
                trainer.tell(
                    local.TrainerAssignment(self._assignment, rank, noticed, saves, connected, replica)
                )
        self._publish()
        self._publisher.wake()
        if self._notice and not self._draining and not any(each.running for each in self._trainers):
            self._draining = True
            self._tasks.spawn(self._drain())

    def _stop_if_due(self, trainer: Trainer, roster: Roster | None) -> None:
        state, is_plain = trainer.state, self._layout == PLAIN
        if trainer.id in self._assignment.restart:
            trainer.stop("the coordinator has it start again")
            if not trainer.running:
                trainer.remove()
                self._trainers[trainer.local_rank] = self._new_trainer(trainer.local_rank)
        elif self._notice and decide.stop_for_notice(state, self._layout):
            grace_seconds = self._pod.settings.grace_seconds if is_plain else 0
            trainer.stop("the pod is on notice", grace_seconds=grace_seconds)
        elif roster and decide.is_broken(state, roster):
            reason = "its replica has lost a member, and restarts as a whole"
            if state.status.loop_exit:
                trainer.stop_soon(reason)
            else:
                trainer.stop(reason, grace_seconds=decide.PEER_LOST_GRACE_SECONDS if is_plain else 0)
        elif roster and decide.is_superseded(state, roster):
            trainer.stop("the job's workers change", grace_seconds=self._pod.settings.grace_seconds)

    def _assign(self, trainer: Trainer, roster: Roster) -> int | None:
        state, slot = trainer.state, trainer.local_rank
        if (rank := decide.rank_in(roster, slot, state, served=self._served[slot])) is not None:
            trainer.assignment = decide.assignment_in(roster, rank, state)
            self._served[slot] = trainer.assignment.roster
        return rank

    def _start(self, trainer: Trainer, roster: Roster | None, rank: int | None) -> None:
        if self._layout != PLAIN:
            if self._checkpoints.state.opened:  # the seed comes from the store
                trainer.start(self._launcher, {local.SEED: str(self._checkpoints.script_seed)})
        elif roster and rank is not None:
            env = rank_environment(self._assignment, roster, rank)
            trainer.start(self._launcher, env, self._pod.restart_args.due())
            trainer.status = TrainerStatus(Stage.READY, settled=roster.number, leader=rank == 0)
            if rank == 0:
                self._master_port = _free_port(self._pod.host)

    def _publish(self) -> None:
        states = [trainer.state for trainer in self._trainers]
        self._coordinator.publish(
            control.WorkerState(
                host=self._pod.host,
                ping_port=self._ping_port,
                master_port=self._master_port,
                layout=self._layout,
                warm=self._launcher.warm if self._layout == PLAIN else self._joined_as is not None,
                trainers=tuple(replace(each, exit=self._redactor.exit(each.exit)) for each in states),
                notice=self._notice,
                grace_seconds=self._pod.settings.grace_seconds,
                saves=self._checkpoints.state,
                node_doomed=self._node_doomed,
                mesh=self._mesh,
            )
        )

    async def _drain(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(self._pod.settings.grace_seconds, DRAIN_SECONDS)):
                await self._checkpoints.drain()
        self._publish()
        await asyncio.sleep(0.05)  # lets the last state leave before the connection closes
        self._end(0)


def _free_port(host: str) -> int:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])
