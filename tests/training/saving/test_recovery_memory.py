"""Recovery needs no more device memory than training: the parts that a CPU can show."""

import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from seawall.training.comm.reducer import GradientReducer
from seawall.training.saving import transfer
from seawall.training.state import codec
from tests.agent.checkpointing.pods import assert_same, tracking

CPU = torch.device("cpu")


class Wire:
    """One end of a channel between two threads. A broadcast moves its tensor when it is waited for."""

    device = CPU

    def __init__(self, messages, *, sends):
        self.messages, self.sends = messages, sends
        self.in_flight_bytes = self.most_bytes = 0

    def broadcast(self, tensor):
        self.in_flight_bytes += tensor.nbytes
        self.most_bytes = max(self.most_bytes, self.in_flight_bytes)
        return tensor

    def wait(self, works):
        for tensor in works:
            if self.sends:
                self.messages.put(tensor.clone())
            else:
                message = self.messages.get(timeout=30)
                assert message.shape == tensor.shape
                tensor.copy_(message)
            self.in_flight_bytes -= tensor.nbytes


def trained():
    model, temperature = nn.Linear(200, 200), nn.Parameter(torch.ones(200, 200))
    optimizer = torch.optim.Adam([*model.parameters(), temperature])
    model(temperature).sum().backward()
    optimizer.step()
    return tracking(model=model, optimizer=optimizer)


@pytest.mark.parametrize("stage_bytes", [1001, 1 << 16, 160_000])
def test_state_passes_whole_through_a_stage_that_it_never_exceeds(monkeypatch, stage_bytes):
    monkeypatch.setattr(transfer, "is_staged", lambda channel: True)
    monkeypatch.setattr(transfer, "STAGE_BYTES", stage_bytes)
    tracked = trained()
    tracked.state.update(
        strided=torch.randn(300, 200, dtype=torch.float64).t(),
        half=torch.randn(50_001).bfloat16(),
        complex=torch.randn(10_000, dtype=torch.complex64).conj(),
        small=[torch.tensor([True, False, True]), torch.tensor(float("nan")), torch.empty(0, 2)],
        packed=[torch.randn(16_000) for _ in range(3)],
    )
    state, messages = codec.encode_with_paths(tracked.state_dict()), queue.SimpleQueue()
    donor, joiner = Wire(messages, sends=True), Wire(messages, sends=False)
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(transfer.send, donor, state.tensors)
        blocks = transfer.blocks_for(specs := transfer.describe(state, tracked, CPU), transfer.Scratch())
        transfer.receive(joiner, blocks)
        sending.result()
    assert_same(transfer.as_tensors(blocks, specs, CPU), list(state.tensors))
    assert (donor.most_bytes, joiner.most_bytes, messages.empty()) == (stage_bytes, stage_bytes, True)


def test_a_joiner_keeps_on_the_host_what_a_module_or_an_optimizer_moves_by_itself():
    tracked = trained()
    tracked.state["average"] = torch.ones(200, 200)
    state = codec.encode_with_paths(tracked.state_dict())
    specs = transfer.describe(state, tracked, CPU)
    large = [
        (path[0], on_device)
        for path, (_, shape, on_device) in zip(state.paths, specs, strict=True)
        if shape == [200, 200]
    ]
    assert sorted(large) == [("job.state", True), ("loose", False), *[("objects", False)] * 5]
    assert {on_device for _, shape, on_device in specs if shape != [200, 200]} == {True}


def test_an_optimizer_lets_go_of_its_old_state_before_it_loads_the_new():
    tracked, held = trained(), []
    optimizer = tracked.objects["optimizer"]
    optimizer.register_load_state_dict_pre_hook(lambda *_: held.append(len(optimizer.state)))
    tracked.load_state_dict(trained().state_dict(), adopt=True)
    assert (held, len(optimizer.state)) == ([0], 3)


def test_a_redo_on_a_device_uses_the_same_buckets():
    buckets, sent = GradientReducer(list(nn.Linear(3000, 3000, device="meta").parameters())), []
    for _ in range(2):
        buckets.begin(sent.append, lambda: None)
        buckets.flush()
        buckets.end(completed=False)
    assert len(sent) == 4
    assert list(map(id, sent[:2])) == list(map(id, sent[2:]))


COUNTS_ITS_TENSORS = """
import gc, seawall, torch
from tests.support.journal import Journal
job, journal = seawall.join(), Journal()
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(8)))
optimizer, forward = torch.optim.AdamW(model.parameters()), torch.compile(model, backend="eager")
job.track(model=model, optimizer=optimizer)
journal.write("start")
gc.freeze()  # the search below then sees only the tensors that are made from here on

def count(_):
    tensors = [each.grad for each in model.parameters()] + gc.get_objects()
    storages = [each.untyped_storage() for each in tensors if type(each) is torch.Tensor and each.is_cpu]
    held = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
    weights = sum(each.nbytes for each in model.parameters())
    journal.write("copies", count=1 + held / weights, seated=job._membership.holds_state)

model[0].weight.register_post_accumulate_grad_hook(count)
data = torch.utils.data.TensorDataset(torch.randn(8, 256))
for step in job.steps(data, batch_size=8):
    step.backward(lambda batch: forward(batch[0]).square().mean())
    optimizer.step()
"""


def test_a_joiner_that_compiles_holds_no_more_copies_of_the_weights_than_a_rank_that_trains(crew):
    job = crew([sys.executable, "-c", COUNTS_ITS_TENSORS], max_workers=1)
    job.until(lambda: len(job.journal.entries("copies")) > 2, "the first steps")
    training = job.journal.entries("copies")[2]["count"]
    job.resize(2)
    job.until(lambda: job.journal.entries("copies", pod="w2", seated=True), "the joiner's first share")
    joiner = job.journal.entries("copies", pod="w2")
    assert 4 <= training < 4.25, "the weights, their gradients and two moments"
    assert joiner[0]["seated"] is False
    assert max(each["count"] for each in joiner) < training + 0.05
