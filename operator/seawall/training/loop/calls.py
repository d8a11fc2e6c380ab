"""One call of `step.backward`, and the ballot in which each attempt at it ends."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from seawall.training.comm.ballots import AnyRank, BitOr, Gather, MeansBallot, Min, Sum, SumByKey
from seawall.training.health.screen import ScreenBallot

LossFunction = Callable[[Any], Any]


@dataclass(frozen=True)
class Request:
    """What the script asks for."""

    fn: LossFunction
    params: Any = None
    scaler: Any = None
    clip: float | None = None
    runs_backward: bool = False  # `fn` leaves the gradient of its summed loss, as `step.run_backward` asks.


@dataclass(frozen=True, order=True)
class Overflow:
    samples: int
    pod: str


@dataclass
class GradientBallot(MeansBallot, ScreenBallot):
    """Its means are those that the script gave to `step.record`."""

    losses: SumByKey[int] = field(default_factory=dict)  # by pipeline stage: each mean times its weight
    loss_weights: SumByKey[int] = field(default_factory=dict)
    squares: Sum[float] = 0.0  # of the summed gradient
    used: BitOr = 0  # a bit for each parameter that has a gradient
    out_of_memory: Min[Overflow | None] = None
    late: AnyRank = False  # A gradient came after its bucket had left (rule 9).
    woken: AnyRank = False  # A parameter that was taken to be idle has a gradient, which was not summed.
    empty_micro_batch: AnyRank = False  # One had no weight and a mean of 0/0, which spoiled the gradient.
    not_finite: AnyRank = False
    bad_losses: Gather[str] = field(default_factory=dict)  # the pods whose own loss is not finite
    quiet: Sum[int] = 0  # how many ranks have no business for a vote at the end of this step

    def loss_and_weight(self) -> tuple[float, float]:
        """In a pipeline, they are those of the last stage that has any."""
        stage = max((stage for stage, weight in self.loss_weights.items() if weight), default=0)
        return self.losses.get(stage, 0.0), self.loss_weights.get(stage, 0.0)


@dataclass
class Call:
    step: int
    index: int  # within the step
    request: Request
    parameters: list[Parameter]
    scaler: Any  # None unless it is enabled
    attempts: int = 0
    not_finite: GradientBallot | None = None  # the first tally that was not finite
    records: list[tuple[str, Any, Any]] = field(default_factory=list)  # a name, a mean and its weight
    losses: list[tuple[Tensor | float, Any]] = field(
        default_factory=list
    )  # each micro-batch's, and its weight
    own_norms: list[Tensor] = field(default_factory=list)  # of the parts of this rank's gradient, unsummed
    done: list[range] = field(default_factory=list)  # the samples whose gradient this replica has

    @property
    def chosen(self) -> bool:
        """The script has named the parameters, so the others' gradients must stay as they are."""
        return self.request.params is not None
