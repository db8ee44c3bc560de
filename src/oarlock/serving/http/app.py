"""The routes of `oarlock serve`, and its limits."""

import asyncio
import contextlib
import dataclasses
import hmac
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from oarlock import __version__
from oarlock.errors import ConfigError, DataError
from oarlock.log import logger
from oarlock.serving.http import monitoring, protocol
from oarlock.serving.http.batching import Batcher, Scored
from oarlock.serving.http.following import Follower
from oarlock.transport import security

MAX_BODY_BYTES = 16 << 20
_BODY_SECONDS = 30.0


@dataclasses.dataclass(frozen=True)
class Settings:
    """`shared_folder` is where several processes keep the table and their metrics."""

    path: Path
    name: str = "model"
    module: str | None = None
    max_rows: int = 10_000
    max_queue: int = 1000
    every: float = 1.0
    device: str = "auto"
    shared_folder: Path | None = None


class Service:
    """One process of a server. `app` is its ASGI application."""

    def __init__(self, settings: Settings, follower: Follower) -> None:
        self._settings = settings
        self._follower = follower
        self._token = security.token()
        self._metrics = monitoring.Metrics(settings.shared_folder)
        self._batcher = Batcher(lambda: follower.version, self._metrics)
        self._queued = 0
        routes = [
            Route("/predict", self._predict, methods=["POST"]),
            Route("/metrics", self._prometheus),
            Route("/v2", self._server_metadata),
            Route("/v2/health/live", self._health),
            Route("/v2/health/ready", self._health),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes.append(Route(f"{model}/infer", self._infer, methods=["POST"]))
            routes.append(Route(f"{model}/ready", self._model_ready))
            routes.append(Route(model, self._model_metadata))
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal}, lifespan=self._following)

    async def _predict(self, request: Request) -> Response:
        async def answer(body: bytes) -> Response:
            scored = await self._score(protocol.read_plain(body), protocol.read_top(request.query_params.get("top")))
            return _json({"predictions": scored.scores.tolist()})

        return await self._admit(request, answer)

    async def _infer(self, request: Request) -> Response:
        async def answer(body: bytes) -> Response:
            self._check_model(request)
            header_length = request.headers.get(protocol.HEADER_LENGTH)
            asked, columns = protocol.read_inference(body, header_length, self._settings.max_rows)
            scored = await self._score(columns, protocol.read_top(asked.parameters.top if asked.parameters else None))
            self._check_version(request, scored.model_id)
            header, binary = protocol.write_inference(asked, self._settings.name, scored.model_id, scored.scores)
            if not asked.wants_binary():
                return Response(header, media_type="application/json")
            lengths = {protocol.HEADER_LENGTH: str(len(header))}
            return Response(header + binary, headers=lengths, media_type="application/octet-stream")

        return await self._admit(request, answer)

    async def _health(self, _: Request) -> Response:
        """A process answers only once it has a model. Probes have no token, so these need none."""
        return _json({"live": True, "ready": True})

    async def _model_ready(self, request: Request) -> Response:
        self._check_model(request)
        return _json({"name": self._settings.name, "ready": True})

    async def _server_metadata(self, request: Request) -> Response:
        self._check_token(request)
        return _json({"name": "oarlock", "version": __version__, "extensions": ["binary_tensor_data"]})

    async def _model_metadata(self, request: Request) -> Response:
        self._check_token(request)
        self._check_model(request)
        version = self._follower.version
        tensors = protocol.describe_tensors(version.input_schema, version.architecture.format, version.objective)
        return _json({"name": self._settings.name, "versions": [version.id], "platform": "oarlock", **tensors})

    async def _prometheus(self, request: Request) -> Response:
        self._check_token(request)
        return Response(self._metrics.render(), media_type=monitoring.CONTENT_TYPE)

    async def _admit(self, request: Request, answer: Callable[[bytes], Awaitable[Response]]) -> Response:
        """Hold a scoring request to the limits, turn its error into a reply, and count it."""
        began = time.monotonic()
        self._queued += 1
        self._metrics.queue.set(self._queued)
        try:
            self._check_token(request)
            if self._queued > self._settings.max_queue:
                message = f"{self._settings.max_queue} requests are waiting (--max-queue); try again shortly"
                raise HTTPException(429, message, {"Retry-After": "1"})
            reply = await answer(await _read_body(request))
        except HTTPException as error:
            reply = await _refusal(request, error)
        except (DataError, ConfigError) as error:
            reply = _json({"error": str(error)}, 413 if isinstance(error, protocol.TooManyRows) else 400)
        except Exception:
            logger.exception("a request failed")
            reply = _json({"error": "scoring failed; the server's log says why"}, 500)
        finally:
            self._queued -= 1
            self._metrics.queue.set(self._queued)
        self._metrics.requests.labels(reply.status_code).inc()
        self._metrics.latency.observe(time.monotonic() - began)
        return reply

    async def _score(self, columns: protocol.Columns, top: int | None) -> Scored:
        return await self._batcher.score(columns, protocol.count_rows(columns, self._settings.max_rows), top)

    def _check_token(self, request: Request) -> None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if self._token and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self._token)
        ):
            message = "send the server's OARLOCK_TOKEN in the header `Authorization: Bearer TOKEN`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def _check_model(self, request: Request) -> None:
        if request.path_params["name"] != self._settings.name:
            raise HTTPException(404, f"the model here is named {self._settings.name!r}")
        self._check_version(request, self._follower.version.id)

    def _check_version(self, request: Request, served: str | None) -> None:
        if request.path_params.get("version", served) != served:
            raise HTTPException(404, "that version is not being served; leave the version out to get the newest")

    @contextlib.asynccontextmanager
    async def _following(self, _: Starlette) -> AsyncIterator[None]:
        stopped = threading.Event()

        def follow() -> None:
            while not stopped.wait(self._settings.every):
                try:
                    self._metrics.failed_updates.inc(self._follower.update())
                except Exception as error:  # A network file system may come back.
                    logger.error("cannot look for a newer model: %s", error)
                self._metrics.note_model(self._follower.version.id, self._follower.entry.written)

        self._metrics.note_model(self._follower.version.id, self._follower.entry.written)
        threading.Thread(target=follow, name="oarlock-following", daemon=True).start()
        yield
        stopped.set()


async def _read_body(request: Request) -> bytes:
    too_large = f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB; send fewer rows at once"
    if int(request.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, too_large)
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise HTTPException(415, "send the body without compression")
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, too_large)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {_BODY_SECONDS:g} s") from None
    return bytes(body)


def _json(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def _refusal(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    reply = _json({"error": error.detail}, error.status_code)
    reply.headers.update(error.headers or {})
    return reply
