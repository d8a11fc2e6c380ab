"""Gets the job's state from a snapshot or a checkpoint, when no process holds it."""

from collections.abc import Callable
from dataclasses import dataclass

from seawall.protocol.control import EventReport, Restored
from seawall.protocol.local import TrainerAssignment
from seawall.protocol.snapshots import START_FROM, Source
from seawall.training.comm.ballots import AnyRank, Ballot, BitOr, Max
from seawall.training.errors import CheckpointCorrupt, CheckpointMissing
from seawall.training.logs import log
from seawall.training.membership.group import Group
from seawall.training.saving import starting
from seawall.training.saving.snapshots.checkpoints import Checkpoints
from seawall.training.state.directory import Directory
from seawall.training.state.hyperparameters import Hyperparameters
from seawall.training.state.local import LocalState

_MOST_EVENTS = 8
_STAYS_STOPPED = (
    "The script ended this run at step {step}, by job.stop() or a break, so no further step follows. To "
    "train on, roll the job back to an earlier checkpoint, or start another from this one's model."
)


@dataclass
class _Choice(Ballot):
    source: Max[Source | None] = None  # Only rank 0 names one.
    damaged: AnyRank = False
    taken: BitOr = 0  # the parts of the source that some stage of a pipeline tracks


class Restorer:
    def __init__(
        self,
        state: LocalState,
        checkpoints: Checkpoints | None,
        run: str,
        assignment: Callable[[], TrainerAssignment],
        report: Callable[[EventReport], None],
    ) -> None:
        """Records the script's settings, so call it before any load. Outside a pod `checkpoints` is None."""
        self._state, self._checkpoints = state, checkpoints
        self._assignment, self._report = assignment, report
        self._all_load = state.sharded or bool(state.tracked.tables)
        objects = state.tracked.reachable().items()
        self._script = Hyperparameters({name: obj for name, obj in objects if not isinstance(obj, Directory)})
        self._settings = state.tracked.settings = {"run": run, "objects": self._script.script}

    def restore(self, group: Group) -> Restored | None:
        """Rank 0 loads replicated state alone, and heals the others later. All ranks load sharded state."""
        state = self._state
        if group.rank and not self._all_load:
            return None
        source = self._load(group, self._checkpoints) if self._checkpoints else None
        if (source is None or source.tier == START_FROM) and self._assignment().pod.has_checkpoint:
            raise CheckpointMissing(
                "The job's status records a checkpoint, and spec.checkpoint.uri now holds none. Bring "
                "the store or its volume back, and restart the job. Deleted and applied again, it starts "
                "from step 0, or from spec.checkpoint.startFrom."
            )
        heals_others = group.place.dimensions or state.tracked.tables
        if (source is None or source.objects) and heals_others and group.rank >= group.place.size:
            return None  # The first replica's initial state is the job's, and heals the others.
        if source is None:
            return Restored(state.step, None, False, group.number)
        state.move_to(source.position)
        if source.tier == START_FROM:
            state.save_request.ask()  # With a checkpoint of its own, the job outlives its source.
        elif source.position.kept and not source.committed:
            state.save_request.ask(source.position.tags, milestone=source.position.milestone)
        state.stored = (state.step, state.stopped) if source.committed else None
        state.verified_step, state.aligned, state.has_save = state.step, True, True
        events = [] if source.objects else self._apply_edits()
        for event in events[:_MOST_EVENTS] if group.rank == 0 else ():
            self._report(event)
        for event in events[_MOST_EVENTS:] if group.rank == 0 else ():
            log.info(event.message)
        return Restored(state.step, f"{source.tier} ({source.name})", source.position.halted, group.number)

    def _load(self, group: Group, checkpoints: Checkpoints) -> Source | None:
        """Loads the newest source that is whole on every rank that loads."""

        agents, damaged = list(dict.fromkeys(each.agent for each in group.members)), list[str]()
        while True:
            found = checkpoints.locate(agents, skip=damaged) if group.rank == 0 else None
            if (source := self._together(group, _Choice(source=found)).source) is None:
                return None
            if not source.objects:
                self._state.check_data(source.position)
            with starting.loading(source, self._state.tracked):
                if self._load_if_whole(group, checkpoints, source):
                    return source
            damaged.append(source.name)

    def _load_if_whole(self, group: Group, checkpoints: Checkpoints, source: Source) -> bool:
        """No rank touches its tracked objects until all have their parts."""
        try:
            fetched = checkpoints.fetch(source)
        except CheckpointCorrupt as error:
            log.warning("%s Looking for another.", error)
            self._together(group, _Choice(damaged=True))
            return False
        outcome = self._together(group, _Choice(taken=fetched.claims.taken))
        if not outcome.damaged:
            fetched.load(outcome.taken)
        return not outcome.damaged

    def _together(self, group: Group, ballot: _Choice) -> _Choice:
        return group.vote("0 the choice of a checkpoint", ballot) if self._all_load else ballot

    def _apply_edits(self) -> list[EventReport]:
        """An edit of the script takes effect when the user starts the job anew, and never in a recovery."""
        tracked, script = self._state.tracked, self._script
        if (saved := tracked.settings) is None:
            tracked.settings = self._settings
            text = "The checkpoint does not record its script's settings, so its own values are in force"
            notes = [("SettingsKept", f"{text}: {script.in_force()}.")] if script.in_force() else []
        elif saved["run"] != self._settings["run"]:
            script.apply(saved["objects"])
            tracked.settings, changes = self._settings, script.changes(saved["objects"])
            notes = [("SettingChanged", f"The script changed {n} from {a} to {b}.") for n, a, b in changes]
            if self._state.stopped:
                notes.insert(0, ("StaysStopped", _STAYS_STOPPED.format(step=self._state.step)))
        else:
            text = "which takes effect once the job is edited, restarted or applied again"
            changes = script.changes(saved["objects"])
            notes = [("SettingsKept", f"{n} stays {a}. The script has {b}, {text}.") for n, a, b in changes]
        text = "is not in the checkpoint, and starts as the script made it"
        notes += [("NotInCheckpoint", f"{name!r} {text}.") for name in tracked.left_as_made]
        return [EventReport(*note) for note in notes]
