"""A joiner's copy from several donors: who gives, which bytes each sends, and what a failure leaves."""

import contextlib
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from seawall.training.comm.links import Links
from seawall.training.saving import parties, stripes, transfer
from seawall.training.saving.parties import Party
from seawall.training.state import codec
from tests.agent.checkpointing.pods import assert_same, tracking

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("localities", "holders", "expected"),
    [
        pytest.param([[0], [1], [2], [3]], [0, 1, 2], [([0, 1, 2], [3])], id="a new node"),
        pytest.param([[0, 1], [2, 3, 4]], [0, 1, 2, 3], [([2, 3], [4])], id="only near ones"),
        pytest.param([[0, 2], [1], [3]], [0, 1], [([0], [2, 3])], id="no far one for a near joiner"),
        pytest.param([[0], [1, 3], [2], [4]], [0, 1, 2], [([1], [3]), ([0, 2], [4])], id="two parties"),
        pytest.param([[n] for n in range(12)], range(11), [(list(range(8)), [11])], id="eight at most"),
    ],
)
def test_who_gives(localities, holders, expected):
    assert parties.form(localities, holders, helpers=True) == [Party(*each) for each in expected]
    assert parties.form(localities, holders, helpers=False) == [Party(a[:1], b) for a, b in expected]


def test_a_helper_has_the_first_donors_checksum():
    assert Party([0, 1, 2, 3], [4]).agreeing({0: "a", 1: "b", 3: "a"}).donors == [0, 3]


@pytest.mark.parametrize(
    ("joiners", "size_bytes", "on_gpus", "striped"),
    [(2, 1 << 40, False, True), (3, 1, False, False), (2, 1 << 29, True, True), (2, 1 << 30, True, False)],
)
def test_many_joiners_and_large_copies_between_gpus_take_a_broadcast(joiners, size_bytes, on_gpus, striped):
    party = Party([0, 1], list(range(2, 2 + joiners)))
    assert party.takes_stripes(size_bytes, on_gpus=on_gpus) == striped


def test_stripes_are_even_and_hold_each_byte_once():
    chance = random.Random(0)
    for _ in range(500):
        sizes = [chance.choice([0, 1, chance.randrange(100)]) for _ in range(chance.randrange(8))]
        twins, donors = [chance.choice([None, n, n]) for n in range(len(sizes))], chance.randint(1, 5)
        dealt = stripes.deal(sizes, twins, donors)
        held = [[(n, byte) for n, start, stop in each for byte in range(start, stop)] for each in dealt]
        assert sorted(sum(held, [])) == [(n, byte) for n, size in enumerate(sizes) for byte in range(size)]  # noqa: RUF017
        assert all(twins[n] is not None for each in held[1:] for n, _ in each)
        own = sum(size for size, twin in zip(sizes, twins, strict=True) if twin is None)
        assert max(map(len, held)) <= max(own, -(-sum(sizes) // donors))


@pytest.fixture
def new_links():
    transport = SimpleNamespace(
        host="127.0.0.1", timeout=timedelta(seconds=30), meter=SimpleNamespace(page=0)
    )
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Links(transport)))


def test_two_joiners_get_every_kind_of_tensor_from_three_donors(new_links, monkeypatch):
    monkeypatch.setattr(stripes, "STAGE_BYTES", 70_001)
    tracked = tracking()
    tracked.state.update(
        strided=torch.randn(300, 200, dtype=torch.float64).t(),
        half=torch.randn(50_001).bfloat16(),
        complex=torch.randn(10_000, dtype=torch.complex64).conj(),
        small=[torch.tensor([True, False, True]), torch.tensor(float("nan")), torch.empty(0, 2)],
    )
    state = codec.encode_with_paths(tracked.state_dict())
    specs, shared = transfer.describe(state, tracked, CPU), state.tensors[1::-1]
    twins = [1, 0, *[None] * (len(specs) - 2)]
    donors = [new_links() for _ in range(3)]
    addresses = [each.listen() for each in donors]

    def give(links, tensors):
        stripes.send([links.accept(), links.accept()], tensors)
        links.close()

    def take(links):
        blocks = transfer.blocks_for(specs, transfer.Scratch())
        sizes = stripes.receive(links, list(map(links.dial, addresses)), blocks, twins)
        return transfer.as_tensors(blocks, specs, CPU), sizes

    with ThreadPoolExecutor(5) as threads:
        given = threads.map(give, donors, [state.tensors, shared, shared])
        for tensors, sizes in threads.map(take, [new_links(), new_links()]):
            assert_same(tensors, list(state.tensors))
            assert max(sizes) - min(sizes) < 3
        assert len(list(given)) == 3


@pytest.mark.parametrize("ending", ["a donor dies", "the roster is superseded"])
def test_a_copy_that_is_cut_short_fails_though_another_donor_is_silent(new_links, ending):
    silent, cut, joiner = new_links(), new_links(), new_links()
    donors = [joiner.dial(each.listen()) for each in (silent, cut)]
    with ThreadPoolExecutor() as threads:
        receiving = threads.submit(
            stripes.receive, joiner, donors, [torch.empty(100, dtype=torch.uint8)], [0]
        )
        link = cut.accept()
        assert link.receive_json() == [[0, 50, 100]]
        link.send(torch.ones(49, dtype=torch.uint8))
        link.flush()
        cut.close() if ending == "a donor dies" else joiner.interrupt()
        with pytest.raises(ConnectionError):
            receiving.result(10)


def test_a_donor_answers_only_a_caller_that_knows_its_secret(new_links):
    donor = new_links()
    host, port, secret = (address := donor.listen()).split()
    with socket.create_connection((host, int(port))) as stranger:
        stranger.sendall(b"x" * len(secret))
        new_links().dial(address).send_json(b"7")
        assert donor.accept().receive_json() == 7
        assert stranger.recv(1) == b""
