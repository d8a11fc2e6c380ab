"""The nodes' connection to the API server."""

import asyncio
import datetime
import json
import logging
from collections.abc import Callable
from http import HTTPStatus

import aiohttp

from seawall.sandbox.client import MERGE_PATCH, Json, RequestError

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
_BOUND_PODS = {"fieldSelector": "spec.nodeName!="}
_WATCH_SECONDS = 300


def timestamp(*, precise: bool = False) -> str:
    now = datetime.datetime.now(datetime.UTC)
    return now.strftime("%Y-%m-%dT%H:%M:%S.%fZ" if precise else "%Y-%m-%dT%H:%M:%SZ")


async def pause(wake: asyncio.Event, seconds: float | None) -> None:
    """Until `wake` is set or the time is up."""
    try:
        async with asyncio.timeout(seconds):
            await wake.wait()
    except TimeoutError:
        pass
    wake.clear()


class Api:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def request(
        self, method: str, path: str, body: Json | None = None, *, patch_type: str = MERGE_PATCH
    ) -> Json:
        """Raises RequestError unless the server answers with success."""
        try:
            async with self._session.request(
                method,
                path,
                data=None if body is None else json.dumps(body),
                headers={"Content-Type": patch_type if method == "PATCH" else "application/json"},
                timeout=aiohttp.ClientTimeout(total=10),
            ) as response:
                answer = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RequestError(f"no answer from the API server: {error!r}") from error
        if not response.ok:
            raise RequestError.from_answer(response.status, answer)
        parsed: Json = json.loads(answer)
        return parsed

    async def find(self, path: str) -> Json | None:
        try:
            return await self.request("GET", path)
        except RequestError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def watch_pods(self, changed: Callable[[Json], None], removed: Callable[[Json], None]) -> None:
        """Report every pod that is bound to a node, for ever, with what was missed during an outage."""
        known: dict[str, Json] = {}

        def record(kind: str, pod: Json) -> None:
            if kind == "DELETED":
                known.pop(pod["metadata"]["uid"], None)
                removed(pod)
            else:
                known[pod["metadata"]["uid"]] = pod
                changed(pod)

        while True:
            try:
                listing = await self.request("GET", "/api/v1/pods?fieldSelector=spec.nodeName!%3D")
                for uid in known.keys() - {pod["metadata"]["uid"] for pod in listing["items"]}:
                    record("DELETED", known[uid])
                for pod in listing["items"]:
                    record("MODIFIED", pod)
                await self._stream(listing["metadata"]["resourceVersion"], record)
            except (RequestError, aiohttp.ClientError, TimeoutError) as error:
                log.warning("The pod watch broke: %s", error)
                await asyncio.sleep(RETRY_SECONDS)

    async def _stream(self, version: str, record: Callable[[str, Json], None]) -> None:
        query = _BOUND_PODS | {
            "watch": "1",
            "resourceVersion": version,
            "timeoutSeconds": str(_WATCH_SECONDS),
        }
        timeout = aiohttp.ClientTimeout(total=_WATCH_SECONDS + 30)
        async with self._session.get("/api/v1/pods", params=query, timeout=timeout) as response:
            response.raise_for_status()
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    if event["type"] == "ERROR":
                        raise RequestError(event["object"].get("message", "the watch expired"))
                    record(event["type"], event["object"])
