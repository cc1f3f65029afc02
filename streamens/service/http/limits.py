"""Limits on connections and on concurrent requests, which never refuse a probe or a scrape."""

import asyncio
import sys
from typing import Any, override

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 4096
MAX_CONCURRENT_REQUESTS = 256
MONITORING_PATHS = frozenset({"/healthz", "/readyz", "/metrics"})


def get_connection_limit() -> int:
    """Return how many connections leave enough file descriptors for commits."""
    if sys.platform == "win32":
        return MAX_CONCURRENT_REQUESTS
    import resource

    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptor_limit == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(descriptor_limit // 2, MAX_CONNECTIONS)


def limit_concurrent_requests(app: ASGIApp, max_requests: int) -> ASGIApp:
    """Wrap `app` to answer 503 while `max_requests` outside `MONITORING_PATHS` are in progress."""
    semaphore = asyncio.Semaphore(max_requests)

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in MONITORING_PATHS:
            await app(scope, receive, send)
        elif semaphore.locked():
            body = {"error": f"{max_requests} requests are already in progress"}
            await JSONResponse(body, 503, {"Retry-After": "1"})(scope, receive, send)
        else:
            async with semaphore:
                await app(scope, receive, send)

    return handle_request


def create_protocol_class(max_connections: int) -> type[asyncio.Protocol]:
    """Return a protocol that closes the least recently used connection at `max_connections`."""
    connections: dict[EvictingProtocol, None] = {}  # least recently used first

    class EvictingProtocol(H11Protocol):
        @override
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            if len(connections) >= max_connections:
                idle_connections = (other for other in connections if other.is_idle)
                evicted = next(idle_connections, next(iter(connections)))
                del connections[evicted]
                evicted.transport.abort()
            connections[self] = None

        @override
        def data_received(self, data: bytes) -> None:
            connections[self] = connections.pop(self, None)
            super().data_received(data)

        @override
        def connection_lost(self, exc: Exception | None) -> None:
            connections.pop(self, None)
            super().connection_lost(exc)

        @property
        def is_idle(self) -> bool:
            return self.cycle is None or self.cycle.response_complete

    return EvictingProtocol
