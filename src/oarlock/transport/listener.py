"""The answering side of a call."""

import contextlib
import hmac
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable, Mapping

from oarlock.errors import ConfigError, OarlockError
from oarlock.log import logger
from oarlock.transport import net, security, wire
from oarlock.transport.wire import Message

# A caller that has not shown the token by then is cut off.
_GREETING_SECONDS = 10.0
_HEALTHY = b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n"


class Listener:
    """Answers calls on one address, with a thread for each connection.

    With `OARLOCK_TOKEN` set, it reads no message from a caller who lacks it.
    """

    def __init__(self, address: str) -> None:
        host, port = net.split_address(address)
        self._token = security.token()
        self._tls = security.tls_for_listening()
        try:
            self.host = net.resolve(host)[0]
        except OSError as error:
            raise ConfigError(f"cannot listen on {address}: {error}") from None
        everywhere = self.host == "::"
        try:
            self._socket = socket.create_server(
                (self.host, port), family=net.family(self.host), backlog=socket.SOMAXCONN, dualstack_ipv6=everywhere
            )
        except OSError:
            causes = "the port is in use, or the address is not this host's"
            raise ConfigError(f"cannot listen on {address}: {causes}") from None
        self.port: int = self._socket.getsockname()[1]
        self._handlers: dict[str, wire.Handler] = {}
        # Given the connection of a caller who only wants to know that this process lives.
        self.on_watch: Callable[[socket.socket], None] = lambda _: None
        self._connections: dict[socket.socket, threading.Thread] = {}
        self._acceptor = threading.Thread(target=self._accept, name="oarlock-listener", daemon=True)
        self._stopped = False

    @property
    def address(self) -> str:
        return net.join_address(self.host, self.port)

    def add(self, handlers: Mapping[str, wire.Handler]) -> None:
        self._handlers.update(handlers)

    def start(self) -> None:
        self._acceptor.start()

    def stop(self, grace: float = 2) -> None:
        """Take no more calls, and give those in progress this long to be answered."""
        self._stopped = True
        _stop_reading(self._socket)
        if self._acceptor.is_alive():
            self._acceptor.join(1)
        self._socket.close()
        deadline = time.monotonic() + grace
        connections = self._connections.copy()
        for connection in connections:
            _stop_reading(connection)
        for thread in connections.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _accept(self) -> None:
        while not self._stopped:
            try:
                connection = self._socket.accept()[0]
                if self._tls is not None:
                    connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
                thread = threading.Thread(target=self._serve, args=(connection,), name="oarlock-call", daemon=True)
                self._connections[connection] = thread
                thread.start()
            except OSError:  # The caller has gone, or this process is out of descriptors for the moment.
                time.sleep(0 if self._stopped else 0.05)

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # Frees the thread of a vanished caller.
            if self._admit(connection):
                while (request := wire.receive(connection)).size and not self._stopped:
                    if request.size == len(wire.WATCH) and request.tobytes() == wire.WATCH:
                        self.on_watch(connection)
                        break
                    wire.send(connection, self._answer(request))
        del self._connections[connection]

    def _admit(self, connection: socket.socket) -> bool:
        connection.settimeout(_GREETING_SECONDS)
        if isinstance(connection, ssl.SSLSocket):
            # The methods of the plain socket, so that a probe need not know whether we use TLS.
            if socket.socket.recv(connection, 4, socket.MSG_PEEK) == b"GET ":
                socket.socket.recv(connection, 1 << 16)
                socket.socket.sendall(connection, _HEALTHY)
                return False
            connection.do_handshake()
        greeting = wire.read(connection, len(wire.GREETING))
        if greeting.startswith(b"GET "):  # A health probe, which needs no token.
            connection.recv(1 << 16)  # Closing on an unread request would reset the connection.
            connection.sendall(_HEALTHY)
            return False
        challenge = secrets.token_bytes(security.PROOF_BYTES)
        connection.sendall(wire.GREETING + challenge)
        if greeting != wire.GREETING:
            return False
        offered = wire.read(connection, security.PROOF_BYTES)
        admitted = self._token is None or hmac.compare_digest(offered, security.proof(self._token, challenge))
        connection.sendall(bytes([admitted]))
        connection.settimeout(None)
        return admitted

    def _answer(self, data: wire.Bytes) -> list[memoryview]:
        try:
            request = wire.decode(data)
            handler = self._handlers.get(request.field("method", str))
            if handler is None:
                raise ConfigError("it has another role in the job; check the address")
            reply = wire.pieces(handler(request))
            if sum(map(len, reply)) > wire.MAX_BYTES:
                raise ConfigError("the reply would be over 1 GiB; use smaller batches or more servers")
            return reply
        except (OarlockError, wire.NotYet) as error:
            return _failure(error, str(error))
        except Exception as error:
            logger.exception("a request failed")
            return _failure(error, f"{type(error).__name__}: {error}")


def _failure(error: Exception, text: str) -> list[memoryview]:
    return wire.pieces(Message({"error": type(error).__name__, "message": wire.printable(text)}))


def _stop_reading(connection: socket.socket) -> None:
    """Wake the thread that waits on it. The method of a TLS socket would also switch its encryption off."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RD)
