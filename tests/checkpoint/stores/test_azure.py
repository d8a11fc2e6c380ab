"""az:// against Azurite, Microsoft's emulator of its blob store."""

import base64
import fcntl
import hmac
import http.client
import os
import secrets
import shutil
import socket
import subprocess
import urllib.parse

import pytest

from seawall.checkpoint import catalog
from seawall.checkpoint.stores import uri
from seawall.checkpoint.stores.base import StoreError
from seawall.checkpoint.stores.connect import open_store
from seawall.sandbox.daemon import Daemon
from seawall.sandbox.ports import LOOPBACK, free_ports
from seawall.sandbox.servers import programs
from tests.agent.checkpointing.pods import commit, restored_step
from tests.checkpoint.stores.test_bucket import exercise

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("npm"), reason="Azurite is installed with npm, which is not on PATH"),
]

VERSION = "3.35.0"  # Later releases need Node.js 22.
ACCOUNT, KEY = "seawall", base64.b64encode(secrets.token_bytes(32)).decode()

# These are the texts that the two kinds of shared access signature sign.
FOR_THE_ACCOUNT = "{account}\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n"
FOR_THE_CONTAINER = "{sp}\n\n{se}\n/blob/{account}/checkpoints\n\n\n\n{sv}\n{sr}\n\n\n\n\n\n"


def install():
    """Returns the server's script. Only the first call on a machine needs the network."""
    prefix = programs.cache_directory() / f"azurite-{VERSION}"
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / ".complete").exists():
            shutil.rmtree(prefix / "node_modules", ignore_errors=True)  # npm keeps a half-unpacked package.
            quiet = [
                "--ignore-scripts",
                "--no-audit",
                "--no-fund",
                "--no-update-notifier",
                "--no-package-lock",
            ]
            subprocess.run(["npm", "install", "--prefix", prefix, *quiet, f"azurite@{VERSION}"], check=True)
            (prefix / ".complete").touch()
    return prefix / "node_modules/.bin/azurite-blob"


def shared_access_signature(template, **fields):
    fields |= {"sp": "racwdl", "se": "2100-01-01T00:00:00Z", "sv": "2019-12-12"}
    signed = template.format(account=ACCOUNT, **fields)
    signature = base64.b64encode(hmac.digest(base64.b64decode(KEY), signed.encode(), "sha256"))
    return urllib.parse.urlencode(fields | {"sig": signature})


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    """The Secret's keys for a server with the container `checkpoints`, less the credential."""
    directory, (port,) = tmp_path_factory.mktemp("azurite"), free_ports(1)
    daemon = Daemon("azurite", directory / "pid", directory / "log")
    address = ["--blobHost", LOOPBACK, "--blobPort", str(port)]
    daemon.start(
        [install(), *address, "--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"],
        {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
    )
    try:
        daemon.wait_until(lambda: listens(port))
        connection = http.client.HTTPConnection(LOOPBACK, port)
        signature = shared_access_signature(FOR_THE_ACCOUNT, ss="b", srt="c")
        connection.request("PUT", f"/{ACCOUNT}/checkpoints?restype=container&{signature}")
        assert connection.getresponse().status == 201
        connection.close()
        yield {
            "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
            "AZURE_STORAGE_ENDPOINT": f"http://{LOOPBACK}:{port}/{ACCOUNT}",
        }
    finally:
        daemon.kill()


@pytest.fixture(params=["an account key", "a shared access signature"])
def secret(request, azurite, monkeypatch):
    """The pod also has what Azure's workload identity webhook injects, which must not count."""
    monkeypatch.setenv("AZURE_CLIENT_ID", "the-pods")
    monkeypatch.setenv("AZURE_TENANT_ID", "tenant")
    monkeypatch.setenv("AZURE_FEDERATED_TOKEN_FILE", "/no/such/token")
    monkeypatch.setenv("AZURE_AUTHORITY_HOST", f"http://{LOOPBACK}:{free_ports(1)[0]}")
    if request.param == "an account key":
        return azurite | {"AZURE_STORAGE_ACCOUNT_KEY": KEY + "\n"}
    return azurite | {"AZURE_STORAGE_SAS_KEY": "?" + shared_access_signature(FOR_THE_CONTAINER, sr="c")}


async def test_every_operation_and_a_file_of_several_blocks(secret):
    store = open_store(uri.parse(f"az://checkpoints/{secrets.token_hex(4)}"), secret)
    await exercise(store)
    data = secrets.token_bytes(21 << 20)
    await store.write("output/1/a b#%20é", data)
    assert await catalog.read(store, "output/1/a b#%20é") == data


def test_pods_save_prune_and_resume(new_pod, secret):
    place = f"az://checkpoints/{secrets.token_hex(4)}"
    pods = [new_pod(place, env=secret, keep=1) for _ in range(3)]
    for step in (1, 2):
        commit(pods, step)
    assert [pod.state.warnings for pod in pods] == [()] * 3
    assert len(pods[0].run(catalog.committed(open_store(uri.parse(place), secret)))) == 1
    assert restored_step(new_pod(place, env=secret, uid="job-b")) == 2


async def test_a_missing_container_is_no_missing_file(azurite):
    secret = azurite | {"AZURE_STORAGE_ACCOUNT_KEY": KEY}
    with pytest.raises(StoreError, match="ContainerNotFound") as caught:
        await catalog.read(open_store(uri.parse("az://missing/run"), secret), "owners/1")
    assert caught.value.refused


def test_a_wrong_key_fails_a_new_job_and_is_not_shown(new_pod, azurite):
    wrong = base64.b64encode(b"not the key").decode()
    pod = new_pod("az://checkpoints/run", env=azurite | {"AZURE_STORAGE_ACCOUNT_KEY": wrong})
    fatal = pod.until(lambda state: state.fatal or state.opened).fatal
    assert ("Authorization" in fatal, wrong in fatal) == (True, False)
