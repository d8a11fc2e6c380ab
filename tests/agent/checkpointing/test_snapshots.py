"""Snapshots in shared memory, their mirrors, and the order of the tiers."""

import asyncio
import dataclasses
import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

from seawall.agent.checkpointing.tiers import peers
from seawall.protocol import snapshots as messages
from seawall.protocol.snapshots import DataPosition, SaveId
from seawall.training.errors import CheckpointCorrupt, SeawallError
from seawall.training.saving.snapshots.checkpoints import Checkpoints
from tests.agent.checkpointing.pods import (
    assert_same,
    commit,
    restore,
    restored_step,
    save,
    state_at,
    tracking,
)
from tests.support.journal import until


def checksummed(pod):
    """Waits until the pod has checksummed its snapshots."""
    for summary in pod.run(peers.list_shares(pod.peer)):
        pod.run(peers.describe(pod.peer, summary.save, summary.share))


def test_a_job_without_a_store_restores_from_its_pods_memory(new_pod):
    pods = [new_pod(None) for _ in range(3)]
    assert restored_step(pods[0], pods) is None
    save(pods, state_at(1), 1)
    save(pods, state_at(2), 2)
    save(pods, state_at(3), 3, only=[0, 2])
    assert restored_step(pods[0], pods) == 2
    assert restored_step(new_pod(None), pods) == 2


def test_two_slots_are_reused_and_each_holds_its_own_steps_values(new_pod):
    pod, tracked = new_pod(None), state_at(0)
    checkpoints, slots = Checkpoints(pod.request, tracked), set()
    for step in range(1, 7):
        tracked.load_state_dict(state_at(step).state_dict())
        options = {"share": 0, "shares": 1, "durable": False, "urgent": False, "mirror": None}
        checkpoints.save(roster=1, sequence=step, position=DataPosition(step), **options)
        tracked.objects["model"][0].weight.data.zero_()
        slots |= set(pod.shm_dir.iterdir())
        assert restored_step(pod) == step
    assert len(slots) == 2


def test_a_trainer_that_dies_while_copying_costs_neither_the_snapshot_nor_the_slot(new_pod):
    pod = new_pod(None)
    save([pod], state_at(1), 1)
    size = next(pod.shm_dir.iterdir()).stat().st_size
    ended = os.posix_spawn(shutil.which("true"), ["true"], {})
    os.waitpid(ended, 0)
    for step in (2, 3, 4):
        slot = pod.request(messages.ReserveSlot(SaveId(1, step, 0), size, f"trainer-{step}", ended))
        with Path(slot.path).open("r+b") as file:
            file.write(b"half a snapshot")
    assert restored_step(pod) == 1
    assert len(list(pod.shm_dir.iterdir())) == 2


def test_the_newer_of_memory_and_store_is_used(new_pod):
    pods = [new_pod(), new_pod()]
    commit(pods, 1)
    save(pods, state_at(2), 2, durable=False)
    source = restore(pods[0], state_at(0), pods)
    assert (source.tier, source.position.step, pods[0].state.commit.step) == ("memory", 2, 1)
    commit([new_pod()], 3, roster=2)
    assert restored_step(pods[0], pods) == 3


def test_a_mirror_stands_in_for_a_lost_pod(new_pod):
    pods = [new_pod(None) for _ in range(3)]
    for step in (1, 2, 3, 4):
        save(pods, state_at(step), step, mirrors=True)
    for pod in pods:
        pod.drain()
        assert (pod.state.mirroring, pod.state.warnings) == (False, ())
    pods[0].close()
    assert restored_step(new_pod(None), pods) == 4
    save(pods, state_at(5), 5, mirrors=True, only=[2])
    assert "not mirrored" in pods[2].until(lambda state: state.warnings).warnings[0]


def test_a_peer_that_dies_after_the_search_leaves_state_untouched_and_the_store_to_fall_back_on(new_pod):
    pods = [new_pod(), new_pod()]
    commit(pods, 1)
    tracked = state_at(0)
    checkpoints = Checkpoints(pods[0].request, tracked)
    source = checkpoints.locate([pod.peer for pod in pods])
    pods[1].close()
    with pytest.raises(CheckpointCorrupt):
        checkpoints.load(source)
    assert_same(tracked.state_dict(), state_at(0).state_dict())
    assert checkpoints.locate([], skip=[source.name]).tier == "store"


@pytest.mark.parametrize("reader", [pytest.param(0, id="a peer's"), pytest.param(1, id="its own")])
def test_damaged_memory_is_not_loaded(new_pod, reader):
    pods = [new_pod(), new_pod()]
    commit(pods, 1)
    before = set(pods[1].shm_dir.iterdir())
    save(pods, state_at(2), 2, durable=False)
    checksummed(pods[1])
    (slot,) = set(pods[1].shm_dir.iterdir()) - before
    with slot.open("r+b") as file:
        file.seek(2000)
        file.write(b"flipped")
    assert restored_step(pods[reader], pods) == 1
    assert "memory snapshot of step 2" in pods[reader].state.warnings[0]


def spoil(root, pattern):
    for path in root.glob(pattern):
        path.write_bytes(bytes(path.stat().st_size))


def test_files_come_from_memory_or_the_cache_before_the_store(new_pod, root, tmp_path):
    cache = tmp_path / "cache"
    pods = [new_pod(), new_pod(), new_pod(cache_dir=cache), new_pod()]
    commit(pods, 1)
    commit(pods, 2)

    def cached_steps():  # os.walk passes over a folder that has just been deleted.
        folders = (Path(folder) for folder, _, names in os.walk(cache) for _ in names)
        return [folder.name.split("-")[2] for folder in folders]

    until(lambda: cached_steps() == ["step2"], "the pruning of the cache, which follows the commit")
    spoil(root, "data/*/share[012]-*")
    assert restored_step(new_pod(cache_dir=cache), pods[:2]) == 2


def test_a_damaged_cache_is_passed_over(new_pod, tmp_path):
    cache = tmp_path / "cache"
    commit([new_pod(cache_dir=cache)], 1)
    spoil(cache, "**/*.safetensors")
    assert restored_step(new_pod(cache_dir=cache)) == 1


def test_a_peer_needs_the_token(new_pod):
    pod = new_pod(None)
    save([pod], state_at(1), 1)
    assert len(asyncio.run(peers.list_shares(pod.peer))) == 1
    with pytest.raises(peers.PeerError):
        asyncio.run(peers.list_shares(dataclasses.replace(pod.peer, token="wrong")))


@pytest.fixture
def limit_shm(monkeypatch):
    """Gives a pod's shared memory a size. Mounting a real tmpfs would need root."""
    allocate = os.posix_fallocate

    def limit(pod, size_bytes):
        def limited(descriptor, offset, length):
            if length + sum(path.stat().st_size for path in pod.shm_dir.iterdir()) > size_bytes:
                raise OSError(errno.ENOSPC, "No space left on device")
            allocate(descriptor, offset, length)

        monkeypatch.setattr(os, "posix_fallocate", limited)

    return limit


def test_shared_memory_that_is_too_small_is_reported_by_name(new_pod, limit_shm):
    pod = new_pod()
    limit_shm(pod, 100_000)
    with pytest.raises(SeawallError, match=f"{pod.shm_dir} is full: a checkpoint needs 0.8 MiB.*sizeLimit"):
        save([pod], state_at(1), 1)


def test_room_for_one_snapshot_is_enough(new_pod, limit_shm, root, tmp_path):
    pod = new_pod()
    limit_shm(pod, 1_000_000)
    commit([pod], 1)
    shutil.move(root, tmp_path / "away")
    save([pod], state_at(2), 2)
    save([pod], state_at(3), 3)
    assert "A save was skipped" in pod.state.warnings[0]
    save([pod], state_at(4), 4, urgent=True)
    shutil.move(tmp_path / "away", root)
    pod.drain()
    assert pod.state.commit.step == 4


def test_a_checkpoint_of_many_files_is_loaded_through_a_small_window(new_pod, monkeypatch):
    monkeypatch.setattr("seawall.training.saving.snapshots.plan.FILE_BYTES", 30_000)
    monkeypatch.setattr("seawall.training.saving.snapshots.plan.WHOLE_BYTES", 1_000)
    commit([new_pod()], 1)
    pod, windows = new_pod(), []
    request = pod.request

    def watched(message):
        windows.append(len(list(pod.shm_dir.iterdir())))
        return request(message)

    pod.request = watched
    assert restored_step(pod) == 1
    assert len(windows) > 25
    assert max(windows) <= 5
    assert not list(pod.shm_dir.iterdir())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_state_on_a_gpu_comes_back(new_pod):
    def job():
        model = torch.nn.Linear(2048, 4096, dtype=torch.bfloat16, device="cuda")
        return tracking(model=model, optimizer=torch.optim.AdamW(model.parameters()))

    pod, saved = new_pod(), job()
    checkpoints = Checkpoints(pod.request, saved)
    for step in (1, 2, 3):
        saved.objects["model"](torch.ones(8, 2048, dtype=torch.bfloat16, device="cuda")).sum().backward()
        saved.objects["optimizer"].step()
        options = {"share": 0, "shares": 1, "durable": True, "urgent": False, "mirror": None}
        checkpoints.save(roster=1, sequence=step, position=DataPosition(step), **options)
    pod.drain()
    loaded = job()
    assert restore(new_pod(), loaded).position.step == 3
    assert_same(loaded.state_dict(), saved.state_dict())
    assert all(state["exp_avg"].is_cuda for state in loaded.objects["optimizer"].state.values())
