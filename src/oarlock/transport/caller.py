"""The asking side of a call. A call may be sent more than once, so handlers must tolerate repeats."""

import threading
from collections.abc import Callable
from typing import Any

import grpc

from oarlock import errors
from oarlock.transport import deadlines, net, security, wire

# An attempt that gets no answer in this time is repeated on a new connection, with twice the patience.
_FIRST_PATIENCE = 5.0


class Unreached(Exception):
    """One attempt failed in a way that a later one may not. The text gives the likely cause."""


class Refused(Unreached):
    """The host answered that nothing listens on the port."""


class Caller:
    """Calls one peer. `check` runs between attempts, and raises to give up early."""

    def __init__(self, name: str, address: str, check: Callable[[], None] = lambda: None) -> None:
        self.name, self.address = name, address
        self.whom = f"{name} at {address}"
        self._check = check
        self._tls = security.tls()
        self._metadata = ((wire.TOKEN_KEY, token),) if (token := security.token()) else None
        self._lock = threading.Lock()
        self._channel: Any = None
        self._stubs: dict[str, Any] = {}

    def call(self, method: str, message: wire.Message, seconds: float | None = None) -> wire.Message:
        """Call until an answer comes or the deadline passes."""
        request = wire.encode(message)
        retry, patience = deadlines.Retry(self.whom, seconds), _FIRST_PATIENCE
        while True:
            before = retry.left
            try:
                return self._send(method, request, max(min(patience, before), 1.5))
            except wire.NotYet as reason:  # The handler has done the waiting.
                self._check()
                retry.note(str(reason))
            except Unreached as cause:
                self._check()
                retry.back_off(str(cause))
                if before - retry.left >= patience:
                    patience *= 2

    def attempt(self, method: str, message: wire.Message, seconds: float) -> wire.Message:
        """Call once. Raises `Unreached` or `NotYet` where `call` would go on."""
        return self._send(method, wire.encode(message), seconds)

    def twin(self) -> "Caller":
        """A caller with a connection of its own, whose short deadlines cannot cut this one's calls."""
        return Caller(self.name, self.address)

    def close(self) -> None:
        with self._lock:
            channel, self._channel, self._stubs = self._channel, None, {}
        if channel is not None:
            channel.close()

    def _send(self, method: str, request: bytes, seconds: float) -> wire.Message:
        if len(request) > wire.MAX_BYTES:
            raise errors.ConfigError(f"a message for {self.whom} is over 1 GiB; use smaller batches or more servers")
        try:
            reply = wire.decode(self._stub(method)(request, timeout=seconds, metadata=self._metadata))
        except grpc.RpcError as error:
            # The next attempt resolves the name again, where gRPC would keep a stale address for 30 s.
            self.close()
            raise self._explain(error.code(), error.details() or "") from None
        except ValueError:  # Another thread's failure closed the channel under us.
            raise Unreached("the connection was lost") from None
        if (kind := reply.fields.get("error")) == wire.NotYet.__name__:
            raise wire.NotYet(reply.fields["message"])
        if kind is not None:
            raise errors.from_name(kind, f"{self.whom}: {reply.fields['message']}")
        return reply

    def _stub(self, method: str) -> Any:
        with self._lock:
            if method not in self._stubs:
                self._channel = self._channel or self._connect()
                self._stubs[method] = self._channel.unary_unary(wire.PATH + method)
            return self._stubs[method]

    def _connect(self) -> Any:
        host, port = net.split_address(self.address)
        try:
            found = net.resolve(host)
        except OSError as error:
            raise Unreached(str(error)) from None
        scheme = "ipv6" if ":" in found[0] else "ipv4"
        target = f"{scheme}:{','.join(net.join_address(address, port) for address in found)}"
        options: list[tuple[str, int | str]] = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit an old one's backoff.
            ("grpc.max_receive_message_length", wire.MAX_BYTES),
        ]
        if not any(self._tls):
            return grpc.insecure_channel(target, options)
        options.append(("grpc.ssl_target_name_override", host))
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(self._tls.authority), options)

    def _explain(self, code: Any, details: str) -> Exception:
        text = details.lower()
        if code == grpc.StatusCode.UNAUTHENTICATED:
            return errors.ConfigError(f"{self.whom} refused our token; set the same OARLOCK_TOKEN for every process")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return errors.ConfigError(f"{self.whom} is another program, role or Oarlock version; check the address")
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return errors.ConfigError(f"{self.whom}: {details}; use smaller batches or more servers")
        if code == grpc.StatusCode.DEADLINE_EXCEEDED or "timeout" in text or "timed out" in text:
            return Unreached("no answer; it is frozen or overloaded, or a firewall drops the packets")
        if "refused" in text:
            return Refused("connection refused; it has not started, has died, or listens on another port")
        if "unreachable" in text or "no route" in text:
            return Unreached("no route to it; its host is down, or the network is cut")
        if "ssl" in text or "tls" in text or "certificate" in text or "verif" in text:
            return Unreached(f"TLS failed; check the OARLOCK_TLS_* variables on both sides ({details})")
        return Unreached(f"the connection was reset; it is restarting, or only one side uses TLS ({details})")
