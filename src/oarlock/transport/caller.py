"""The asking side of a call. A call may be sent more than once, so handlers must tolerate repeats."""

import contextlib
import errno
import select
import socket
import ssl
from collections.abc import Callable, Iterator

from oarlock import errors
from oarlock.transport import deadlines, net, security, wire
from oarlock.transport.wire import Message

# A call that hears nothing for this long is repeated on a new connection, with twice the patience.
_FIRST_PATIENCE = 5.0
# Longer than a handler waits before it answers `NotYet`.
_LEAST_PATIENCE = 1.5
_TLS_ALERT = b"\x15\x03"


class Unreached(Exception):
    """One attempt failed in a way that a later one may not. The text gives the likely cause."""


class Refused(Unreached):
    """The host answered that nothing listens on the port."""


class Caller:
    """Calls one peer. `check` runs between attempts, and raises to give up early.

    Any thread may `attempt`. The other methods share a connection, and are for one thread at a time.
    """

    def __init__(self, name: str, address: str, check: Callable[[], None] = lambda: None) -> None:
        self.name = name
        self.address = address
        self.whom = f"{name} at {address}"
        self._check = check
        self._tls = security.tls_for_calling()
        self._token = security.token()
        self._connection: socket.socket | None = None
        # The socket that is being greeted, before it becomes `_connection`.
        self._opening: socket.socket | None = None
        self._request = b""
        # Whether `_request` has gone out on `_connection`, and its reply is unread.
        self._awaited = False

    def attempt(self, method: str, message: Message, seconds: float) -> Message:
        """Call once, on a connection of its own. Raises `Unreached` or `NotYet` where `call` would go on."""
        request = self._encode(method, message)
        with _explained(), self._connect(seconds) as connection:
            connection.sendall(request)
            return self._decode(wire.receive(connection))

    def watch(self, seconds: float) -> socket.socket:
        """A connection of its own, which the listener hands to its `on_watch`."""
        with _explained():
            connection = self._connect(seconds)
            connection.sendall(wire.WATCH)
            return connection

    def redirect(self, name: str, address: str) -> None:
        """Call another peer from now on, and send it the call in progress. Any thread may do this."""
        self.name = name
        self.address = address
        self.whom = f"{name} at {address}"
        self.interrupt()

    def interrupt(self) -> None:
        """End the attempt in progress, as if its connection had broken. Any thread may do this."""
        for connection in filter(None, [self._opening, self._connection]):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # A TLS socket's own method is not thread-safe.

    def call(self, method: str, message: Message, seconds: float | None = None) -> Message:
        """Call until an answer comes or the deadline passes."""
        self.send(method, message)
        return self.receive(seconds)

    def send(self, method: str, message: Message) -> None:
        """Start a call, which `receive` finishes. Connecting and every retry are left to that."""
        if self._awaited:
            self.close()
        self._request = self._encode(method, message)
        if self._connection is not None:
            with contextlib.suppress(Unreached), self._using(_FIRST_PATIENCE) as connection:
                self._awaited = True
                connection.sendall(self._request)

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def has_answered(self) -> bool:
        """Whether the reply to `send` has begun to arrive."""
        if self._connection is None:
            return False
        arrivals = select.poll()
        arrivals.register(self._connection, select.POLLIN)
        return bool(arrivals.poll(0))

    def receive(self, seconds: float | None = None) -> Message:
        """Wait for the reply to `send`, and send again until it comes or the deadline passes."""
        retry = deadlines.Retry(self.whom, seconds)
        patience = _FIRST_PATIENCE
        while True:
            before = retry.left
            try:
                with self._using(max(min(patience, before), _LEAST_PATIENCE)) as connection:
                    if not self._awaited:
                        self._awaited = True
                        connection.sendall(self._request)
                    reply = wire.receive(connection)
                    self._awaited = False
                return self._decode(reply)
            except wire.NotYet as reason:  # The handler has done the waiting.
                self._check()
                retry.note(str(reason))
            except Unreached as cause:
                self._check()
                retry.back_off(str(cause))
                if before - retry.left >= patience:
                    patience *= 2

    def close(self) -> None:
        connection = self._connection
        self._connection = None
        self._awaited = False
        if connection is not None:
            connection.close()

    def __del__(self) -> None:
        if hasattr(self, "_connection"):  # `__init__` may have raised.
            self.close()

    @contextlib.contextmanager
    def _using(self, seconds: float) -> Iterator[socket.socket]:
        """The kept connection. A failure or Ctrl-C may leave half a message on it, and so closes it."""
        try:
            if self._connection is None:
                address = self.address
                self._connection = self._connect(seconds, kept=True)
                if self.address != address:  # Another thread called `redirect` meanwhile.
                    raise ConnectionError("another has taken its place")
            if self._connection.gettimeout() != seconds:
                self._connection.settimeout(seconds)
            yield self._connection
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise _explain(error) from None
            raise

    def _connect(self, seconds: float, *, kept: bool = False) -> socket.socket:
        """The name is resolved each time, since a restarted peer may have moved."""
        host, port = net.split_address(self.address)
        try:
            *others, last = net.resolve(host)
        except OSError as error:
            raise Unreached(str(error)) from None
        for address in others:
            with contextlib.suppress(OSError):
                return self._greet(socket.create_connection((address, port), seconds), host, kept)
        return self._greet(socket.create_connection((last, port), seconds), host, kept)

    def _greet(self, connection: socket.socket, host: str, kept: bool) -> socket.socket:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls is not None:
                connection = self._tls.wrap_socket(connection, server_hostname=host, do_handshake_on_connect=False)
            if kept:
                self._opening = connection
            if isinstance(connection, ssl.SSLSocket):
                connection.do_handshake()
            connection.sendall(wire.GREETING)
            greeting = wire.read(connection, len(wire.GREETING))
            if greeting.startswith(_TLS_ALERT) or connection.getsockname() == connection.getpeername():
                raise ConnectionError  # A socket can meet itself on a port of this host where nothing listens.
            if greeting != wire.GREETING:
                raise errors.ConfigError(f"{self.whom} is another program or Oarlock version; check the address")
            connection.sendall(security.proof(self._token, wire.read(connection, security.PROOF_BYTES)))
            if wire.read(connection, 1) != b"\1":
                raise errors.ConfigError(f"{self.whom} refused our token; set the same OARLOCK_TOKEN for every process")
        except BaseException:
            connection.close()
            raise
        return connection

    def _encode(self, method: str, message: Message) -> bytes:
        request = wire.encode(Message({**message.fields, "method": method}, message.arrays, message.parts))
        if len(request) > wire.MAX_BYTES:
            raise errors.ConfigError(f"a message for {self.whom} is over 1 GiB; use smaller batches or more servers")
        return request

    def _decode(self, data: wire.Bytes) -> Message:
        reply = wire.decode(data)
        kind = reply.fields.get("error")
        if kind == wire.NotYet.__name__:
            raise wire.NotYet(reply.fields["message"])
        if kind is not None:
            raise errors.from_name(kind, f"{self.whom}: {reply.fields['message']}")
        return reply


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _explain(error) from None


def _explain(error: OSError) -> Unreached:
    if isinstance(error, TimeoutError):
        return Unreached("no answer; it is frozen or overloaded, or a firewall drops the packets")
    if isinstance(error, ConnectionRefusedError):
        return Refused("connection refused; it has not started, has died, or listens on another port")
    if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
        return Unreached(f"TLS failed; check the OARLOCK_TLS_* variables on both sides ({error})")
    if error.errno in (errno.ENETUNREACH, errno.EHOSTUNREACH):
        return Unreached("no route to it; its host is down, or the network is cut")
    return Unreached(f"the connection was reset; it is restarting, or only one side uses TLS ({error})")
