"""The answering side of a call."""

import functools
import hmac
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from oarlock.errors import ConfigError, OarlockError
from oarlock.log import logger
from oarlock.transport import net, security, wire

# A call that waits for a step holds a thread, so a large job needs a few for each worker. They start on demand.
_THREADS = 2048


class Listener:
    """Answers calls on one address. With `OARLOCK_TOKEN` set, it refuses those that lack it."""

    def __init__(self, address: str, *, health: bool = False) -> None:
        host, port = net.split_address(address)
        try:
            self.host = net.resolve(host)[0]
        except OSError as error:
            raise ConfigError(f"cannot listen on {address}: {error}") from None
        self._token = security.token()
        self._methods: dict[str, Any] = {}
        options = [
            ("grpc.so_reuseport", 0),  # Otherwise two servers share a port in silence.
            ("grpc.max_receive_message_length", wire.MAX_BYTES),
        ]
        self._server = grpc.server(ThreadPoolExecutor(_THREADS, "oarlock-rpc"), [self], options=options)
        if health:
            from grpc_health.v1 import health as checks
            from grpc_health.v1 import health_pb2_grpc

            health_pb2_grpc.add_HealthServicer_to_server(checks.HealthServicer(), self._server)
        tls, bound = security.tls(), net.join_address(self.host, port)
        try:
            if tls.certificate is not None:
                credentials = grpc.ssl_server_credentials([(tls.key, tls.certificate)])
                self.port = int(self._server.add_secure_port(bound, credentials))
            else:
                self.port = int(self._server.add_insecure_port(bound))
        except RuntimeError:
            causes = "the port is in use, or the address is not this host's"
            raise ConfigError(
                f"cannot listen on {address}: {causes}" + ", or the TLS key is bad" * (tls.key is not None)
            ) from None

    @property
    def address(self) -> str:
        return net.join_address(self.host, self.port)

    def add(self, handlers: Mapping[str, wire.Handler]) -> None:
        for name, handler in handlers.items():
            self._methods[wire.PATH + name] = grpc.unary_unary_rpc_method_handler(functools.partial(_answer, handler))

    def start(self) -> None:
        self._server.start()

    def stop(self, grace: float = 2) -> None:
        self._server.stop(grace).wait(grace + 5)

    def service(self, call: Any) -> Any:
        """gRPC's hook for choosing a handler. It runs before the request's body is read."""
        method = self._methods.get(call.method)
        if method is not None and self._token is not None:
            offered = dict(call.invocation_metadata).get(wire.TOKEN_KEY, b"")
            if not hmac.compare_digest(offered, self._token):
                return _REFUSE
        return method


def _answer(handler: wire.Handler, request: bytes, _: object) -> bytes:
    try:
        reply = handler(wire.decode(request))
    except (OarlockError, wire.NotYet) as error:
        reply = wire.Message({"error": type(error).__name__, "message": str(error)})
    except Exception as error:
        logger.exception("a request failed")
        reply = wire.Message({"error": type(error).__name__, "message": f"{type(error).__name__}: {error}"})
    return wire.encode(reply)


_REFUSE = grpc.stream_unary_rpc_method_handler(lambda _, call: call.abort(grpc.StatusCode.UNAUTHENTICATED, "token"))
