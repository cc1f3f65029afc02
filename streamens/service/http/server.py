"""Running the HTTP server on a background thread."""

import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn

from streamens.errors import ConfigError
from streamens.service.config import HttpConfig
from streamens.service.http.auth import is_loopback
from streamens.service.http.endpoints import create_app
from streamens.service.http.limits import (
    MAX_CONCURRENT_REQUESTS,
    create_protocol_class,
    get_connection_limit,
    limit_concurrent_requests,
)
from streamens.service.status import Status

GRACEFUL_SHUTDOWN_SECONDS = 2
THREAD_JOIN_TIMEOUT_SECONDS = 5


@contextlib.contextmanager
def run_http_server(config: HttpConfig, status: Status) -> Iterator[None]:
    """Serve `status` on `config.listen` until the context exits."""
    listener = _open_listener(config.listen)
    app = create_app(config, status, is_loopback(listener.getsockname()[0]))
    max_connections = get_connection_limit()
    server = uvicorn.Server(
        uvicorn.Config(
            limit_concurrent_requests(app, min(MAX_CONCURRENT_REQUESTS, max_connections // 2)),
            http=create_protocol_class(max_connections),
            # The event loop accepts up to `backlog` sockets per iteration, and evicts later.
            backlog=max_connections // 8,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=GRACEFUL_SHUTDOWN_SECONDS,
        )
    )
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(THREAD_JOIN_TIMEOUT_SECONDS)
        listener.close()


def _open_listener(address: str) -> socket.socket:
    """Return a socket that listens on "[HOST:]PORT". The default host is 127.0.0.1."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, int(port)), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {address}: {error}") from None
    # Accepted sockets inherit TCP_NODELAY. Without it, each response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
