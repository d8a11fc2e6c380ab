"""Applies the screen of `health/screen.py` to a group: who computes whose share, and who is to blame."""

from collections.abc import Callable

from seawall.protocol.control import IncidentReport
from seawall.protocol.terms import Action, Cause
from seawall.training.errors import Corruption
from seawall.training.health.screen import Ruling, Screen, ScreenBallot
from seawall.training.membership.group import Group


class Screening:
    def __init__(self, is_on: Callable[[], bool], width: int) -> None:
        """`width` is the number of ranks that compute a gradient in lockstep."""
        self.is_on, self._width, self.screen = is_on, width, Screen()

    def source(self, group: Group) -> int:
        """Returns the rank whose share this one computes. Shares pass to another pod where there is one."""
        if not (turn := self.screen.turn(group.key)):
            return group.rank
        ranks, width = group.sync_group.ranks, self._width
        in_first_pod = sum(group.members[rank].pod == group.members[ranks[0]].pod for rank in ranks)
        stride = max(width, in_first_pod // width * width) if in_first_pod < len(ranks) else width
        return ranks[(group.sync_group.index + turn * stride) % len(ranks)]

    def fill(self, ballot: ScreenBallot, norm: float, group: Group) -> None:
        first = group.rank - group.rank % self._width
        self.screen.fill(ballot, norm, self.source(group), group.rank, group.pod_of_ranks(first, self._width))

    def rule(self, tally: ScreenBallot) -> Ruling | None:
        return self.screen.rule(tally, replicas=tally.voters // self._width)

    def blame(self, ruling: Ruling, step: int) -> list[IncidentReport]:
        """Raises Corruption in a process that is wrong for the second time, which then has to make way."""
        reports = []
        for wrong in {each.process: each for each in ruling.wrong}.values():
            assert ruling.right is not None
            text = (
                f"gradient of step {step} had the norm {wrong.norm:.3g}, where two other results for the "
                f"same samples had {ruling.right.norm:.3g}. It did not reach the model"
            )
            if not wrong.warned:
                text = f"Rank {wrong.rank}'s {text}."
                reports.append(IncidentReport(Cause.CORRUPTION, Action.RETRY, text, wrong.pod))
            elif wrong.process == self.screen.process:
                raise Corruption(f"Its {text}, but it is not the first", outvoted=wrong.pod is not None)
        return reports
