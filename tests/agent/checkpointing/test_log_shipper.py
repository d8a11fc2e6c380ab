"""A pod's log reaches the store whole, without its secrets and within its cap."""

import asyncio

import pytest

from seawall.agent.checkpointing import log_shipper
from seawall.agent.checkpointing.log_shipper import LogShipper, SegmentWriter
from seawall.agent.pod import Pod
from seawall.agent.process import transcript
from seawall.agent.process.transcript import Stream, Transcript
from seawall.agent.redaction import Redactor
from seawall.checkpoint import logs
from seawall.controller.pods.build import Installation, build_pod
from seawall.protocol.control import PodAssignment, Roster
from seawall.protocol.terms import PER_PROCESS
from tests.agent.checkpointing.output.leaders import store_at
from tests.controller.builders import job, template


def stored(root, role="*"):
    segments = sorted(root.glob(f"logs/uid/{role}/pod/*.log"), key=lambda path: path.name)
    return [logs.parse_line(line)[1] for path in segments for line in path.read_bytes().split(b"\n")[:-1]]


def told(*ranks, workers=2, index=1):
    return PodAssignment(index=index, roster=Roster(1, PER_PROCESS, 0, workers, workers, False, ranks))


@pytest.fixture
async def pod(root, monkeypatch):
    async def opened():
        return store_at(root)

    monkeypatch.setattr(log_shipper, "PERIOD_SECONDS", 0.01)
    root.mkdir()
    secret, lines = {}, Transcript()
    shipper = LogShipper(lines, "uid", "pod", Redactor(secret, {}))
    shipper.start(opened)
    shipper.secret, shipper.stdout = secret, Stream(lines)
    yield shipper
    await shipper.close()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def test_no_value_of_the_secret_is_stored_even_in_parts_or_after_a_rotation(pod, root):
    key_file = '{"private_key": "-----BEGIN KEY-----\\nMIIEvQIBADANBg\\n-----END KEY-----"}'
    pod.secret.update(AWS_SECRET_ACCESS_KEY="hunter2222\n", GOOGLE_KEY=key_file, AWS_REGION="us-east-1")
    for part in (b"us-east-1 hunt", b"er2222\nMIIEvQIBADANBg\n"):
        pod.stdout.write(part)
    await until(lambda: stored(root))
    pod.secret["AWS_SECRET_ACCESS_KEY"] = "swordfish"
    pod.stdout.write(b"hunter2222 swordfish\n" + b"x" * (logs.LINE_BYTES - 5) + b"swordfish and more\n")
    await until(lambda: len(stored(root)) == 4)
    assert stored(root)[:3] == [b"us-east-1 [secret]", b"[secret]", b"[secret] [secret]"]
    assert stored(root)[3].endswith(b"x[secr [cut]")


async def test_no_secret_variable_is_stored(pod, root):
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "digits-env", "key": "token"}}}
    given = job(template=template({"env": [token, {"name": "MODEL", "value": "llama-tiny"}]}))
    trainer = build_pod(given, Installation("seawall", "seawall:7000", "PEM"), name="pod")["spec"][
        "containers"
    ][0]
    env = {each["name"]: each.get("value", f"{each['name']}'s value") for each in trainer["env"]}
    pod._redactor = Redactor(
        {}, Pod.from_environment(env | {"WANDB_API_KEY": "from-envFrom"}).secret_variables
    )
    pod.stdout.write(f"--token={env['HF_TOKEN']} --model={env['MODEL']} from-envFrom\n".encode())
    await until(lambda: stored(root))
    assert stored(root) == [b"--token=[secret] --model=llama-tiny [secret]"]


async def test_the_leaders_history_has_a_pods_lines_from_its_promotion_to_its_end(pod, root):
    for assignment, line in [
        (told(index=0), b"joins"),
        (told(1), b"follows"),
        (told(0), b"leads"),
        (told(), b"ends"),
    ]:
        pod.observe(assignment, has_leader=False)
        pod.stdout.write(line + b"\n")
    await until(lambda: len(stored(root)) == 4)
    assert (stored(root, "others"), stored(root, "leader")) == ([b"joins", b"follows"], [b"leads", b"ends"])


async def test_the_first_worker_stands_in_for_the_leader_while_the_job_loads(pod, root):
    pod.stdout.write(b"before the coordinator has spoken\n")
    pod.observe(told(workers=0, index=0), has_leader=False)
    pod.stdout.write(b"loads\n")
    await until(lambda: len(stored(root, "leader")) == 2)


async def test_an_outage_costs_only_the_lines_that_memory_cannot_hold(
    pod, root, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(transcript, "BUFFER_BYTES", 100)
    root.rename(tmp_path / "away")
    pod.stdout.write(b"first\n")
    await until(lambda: "cannot be stored at present" in caplog.text)
    for number in range(10):
        pod.stdout.write(b"%d\n" % number)
    (tmp_path / "away").rename(root)
    await until(lambda: b"9" in stored(root))
    first, note, *rest = stored(root)
    assert (first, rest) == (b"first", [b"7", b"8", b"9"])
    assert note.startswith(b"seawall: 7 lines were not stored")


async def test_a_log_over_its_cap_keeps_its_beginning_and_its_end(root, monkeypatch):
    monkeypatch.setattr(logs, "SEGMENT_BYTES", 200)
    monkeypatch.setattr(log_shipper, "CAP_BYTES", 2000)
    monkeypatch.setattr(log_shipper, "FIRST_SEGMENTS", 2)
    root.mkdir()
    writer = SegmentWriter("uid", "pod")
    for number in range(200):
        writer.add(*logs.stamped(number, [b"%d" % number]), leads=True)
        if number % 10 == 9:
            await writer.send(store_at(root))
            assert sum(path.stat().st_size for path in root.rglob("*.log")) <= 2000
    lines = stored(root)
    (gap,) = (place for place, line in enumerate(lines) if b"was deleted" in line)
    assert [int(line) for line in lines[:gap]] == list(range(12))
    assert [int(line) for line in lines[gap + 1 :]] == list(range(201 + gap - len(lines), 200))
    assert len(lines) > 40


def test_a_progress_bar_that_never_ends_its_line_takes_little_memory_and_keeps_its_last_state():
    lines = Transcript()
    stream = Stream(lines)
    for number in range(20_000):
        stream.write(b"step %d of 20000\r" % number)
    stream.write(b"done\n")
    (taken,) = lines.take()
    assert taken.text.endswith(b"\rstep 19999 of 20000\rdone")
    assert len(taken.text) < logs.LINE_BYTES
