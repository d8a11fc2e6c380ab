"""A worker dies while a communicator forms, against a model of the lock in torch's `ProcessGroupNCCL`."""

import contextlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from seawall.protocol.snapshots import Peer
from seawall.training.comm import nccl, process_group
from seawall.training.errors import Interrupted
from seawall.training.membership import group as groups
from seawall.training.membership.group import Group, RankInfo
from tests.support.journal import until

PATIENCE_SECONDS = 30
TIMEOUT, ERROR_HANDLING = "TORCH_NCCL_NONBLOCKING_TIMEOUT", "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Communicator:
    """A call that waits for a dead peer holds the lock until its timeout, and `abort` needs that lock."""

    def __init__(self, library):
        self.library, self.stuck_in = library, library.stuck_in
        self.lock, self.aborted = threading.Lock(), threading.Event()

    def _call(self, name):
        with self.lock:
            if name == self.stuck_in:
                self.library.stuck.set()
                self.library.timed_out.wait(PATIENCE_SECONDS)
                raise RuntimeError("NCCL timeout in waitReady")
        return SimpleNamespace(is_completed=lambda: True, wait=lambda: True)

    def eager_connect_single_device(self, device):
        self._call("connect")

    def allreduce(self, tensors, options):
        return self._call("allreduce")

    def broadcast(self, tensors, options):
        return self._call("broadcast")

    def get_error(self):
        return ErrorType.SUCCESS

    def abort(self):
        with self.lock:
            self.aborted.set()


class Library:
    """Stands in for the class `dist.ProcessGroupNCCL`."""

    def __init__(self):
        self.made, self.calls, self.stuck_in = [], [], None
        self.stuck, self.timed_out = threading.Event(), threading.Event()
        self.Options = lambda: SimpleNamespace(config=SimpleNamespace())

    def __call__(self, store, rank, size, options):
        self.calls.append("construct")
        self.made.append(Communicator(self))
        return self.made[-1]


@pytest.fixture
def library(monkeypatch):
    library = Library()
    monkeypatch.setattr(dist, "ProcessGroupNCCL", library, raising=False)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: library.calls.append("empty the cache"))
    for name in ("set_device", "Stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(groups, "ABORT_SECONDS", 0.2)
    yield library
    library.timed_out.set()
    process_group.await_disposals()


@pytest.fixture
def membership(new_job):
    membership = new_job()[0]._membership
    membership.holds_state = True
    return membership


def new_group(membership, number):
    """Rank 0 of two. Outside a pod, a rank that would end its process raises RuntimeError instead."""
    roster = replace(membership._agent.roster, number=number, world_size=2)
    membership.group = Group(roster, 0, replace(membership._transport, backend=nccl.Nccl), membership._agent)
    membership.group.set_members([RankInfo(pod, pod, Peer("127.0.0.1", 0, "")) for pod in ("a", "b")])
    return membership.group


def form_until_the_peer_is_missed(group, library, call):
    library.stuck_in = call
    with ThreadPoolExecutor() as threads:
        forming = threads.submit(group.form, "everyone", [0, 1])
        assert library.stuck.wait(PATIENCE_SECONDS)
        group.interrupt()
        with pytest.raises(Interrupted):
            forming.result(PATIENCE_SECONDS)
    library.stuck_in = None


@pytest.mark.parametrize("call", ["connect", "allreduce", "broadcast"])
def test_a_survivor_forms_the_next_group_while_the_last_still_holds_its_lock(membership, library, call):
    form_until_the_peer_is_missed(new_group(membership, 1), library, call)
    membership.close_group()
    communicator = new_group(membership, 2).form("everyone", [0, 1])
    communicator.wait([communicator.all_reduce(torch.ones(1))])
    membership.close_group()
    abandoned, following = library.made
    assert (abandoned.lock.locked(), abandoned.aborted.is_set(), membership.holds_state) == (
        True,
        False,
        True,
    )
    assert following.aborted.is_set()


def test_an_abandoned_communicator_is_aborted_once_its_forming_has_timed_out(membership, library):
    form_until_the_peer_is_missed(new_group(membership, 1), library, "allreduce")
    membership.close_group()
    library.timed_out.set()
    until(library.made[0].aborted.is_set, "the abort", PATIENCE_SECONDS)


def test_forming_has_a_deadline_though_no_roster_interrupts_it(membership, library, monkeypatch):
    monkeypatch.setattr(process_group, "FORMING_SECONDS", 0.05)
    library.stuck_in = "allreduce"
    with pytest.raises(Interrupted, match="did not form within"):
        new_group(membership, 1).form("everyone", [0, 1])
    assert membership.group.close()


def test_a_communicator_that_has_had_the_scripts_tensors_is_waited_for(membership, library):
    new_group(membership, 1).form("everyone", [0, 1])
    with library.made[0].lock, pytest.raises(RuntimeError, match="abort hangs"):
        membership.close_group()


def test_torchs_cache_is_emptied_before_each_communicator(membership, library):
    for number in (1, 2):
        new_group(membership, number).form("everyone", [0, 1])
        membership.close_group()
    assert library.calls == ["empty the cache", "construct"] * 2


def test_the_users_variables_win(monkeypatch):
    theirs = {TIMEOUT: "7", ERROR_HANDLING: "3", "NCCL_RAS_ENABLE": "1"}
    monkeypatch.setattr(os, "environ", dict(theirs))
    nccl.configure(regroups=True)
    assert os.environ == theirs


def test_outside_a_pod_nothing_regroups_so_the_watchdog_stays(new_job, monkeypatch):
    monkeypatch.setattr(os, "environ", env := {k: v for k, v in os.environ.items() if "NCCL" not in k})
    new_job()
    assert (env.get(TIMEOUT), env.get(ERROR_HANDLING)) == ("120", None)


NOTES_ITS_VARIABLES = """
import os, signal, sys, seawall
from tests.support.journal import Journal
seawall.join(in_place=sys.argv[1] == "True")
Journal().write("start", **{name: value for name, value in os.environ.items() if "NCCL" in name})
signal.pause()
"""


@pytest.mark.parametrize(("in_place", "handling"), [(True, "0"), (False, None)])
def test_forming_is_always_bounded_and_the_watchdog_is_off_only_where_ranks_regroup(crew, in_place, handling):
    job = crew([sys.executable, "-c", NOTES_ITS_VARIABLES, str(in_place)], max_workers=1)
    (env,) = job.until(lambda: job.journal.entries("start"), "the join")
    assert (env.get(TIMEOUT), env.get(ERROR_HANDLING)) == ("120", handling)
