"""The HTTP endpoints: probes, metrics, the live page and read-only predictions."""

import asyncio
import sys

import prometheus_client
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from streamens.connector_api.contracts import Messages
from streamens.pipeline.feature_coverage import NO_KNOWN_FEATURE
from streamens.pipeline.output import encode
from streamens.report.page import CONTENT_SECURITY_POLICY, render_page
from streamens.report.results import ModelResult
from streamens.service.config import HttpConfig
from streamens.service.http.auth import AccessPolicy
from streamens.service.prometheus import ServiceMetrics
from streamens.service.status import CommittedShardView, Status

PAGE_REFRESH_SECONDS = 15
# A request acquires the GIL about ten times, and by default waits up to 5 ms each time.
GIL_SWITCH_INTERVAL_SECONDS = 0.0005
_BOM_AND_WHITESPACE = b"\xef\xbb\xbf \t\r\n"


def create_app(config: HttpConfig, status: Status, listens_on_loopback: bool) -> Starlette:
    """Return the ASGI application that serves `status`."""
    endpoints = _Endpoints(config, status, AccessPolicy(listens_on_loopback))
    routes = [
        Route("/", endpoints.get_page),
        Route("/healthz", endpoints.get_liveness),
        Route("/readyz", endpoints.get_readiness),
        Route("/metrics", endpoints.get_metrics),
        Route("/predict", endpoints.post_predict, methods=["POST"]),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _build_error_response})


class _Endpoints:
    """Starlette runs the synchronous handlers in its thread pool, so they cannot delay a probe."""

    def __init__(self, config: HttpConfig, status: Status, access_policy: AccessPolicy) -> None:
        self._config = config
        self._status = status
        self._access_policy = access_policy
        self._metrics = ServiceMetrics(status)

    async def get_liveness(self, request: Request) -> Response:
        return self._build_probe_response(self._status.get_liveness_error())

    async def get_readiness(self, request: Request) -> Response:
        return self._build_probe_response(self._status.get_readiness_error())

    async def get_metrics(self, request: Request) -> Response:
        # asyncio's executor is separate from Starlette's thread pool, which `/predict` can fill.
        body = await asyncio.to_thread(prometheus_client.generate_latest, self._metrics.registry)
        return Response(body, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    def get_page(self, request: Request) -> Response:
        self._access_policy.authorize_request(request)
        shards = sorted(self._status.shards.items())
        results = [
            ModelResult(
                name=f"shard {shard}" if len(shards) > 1 else view.summary.model_name,
                summary=view.summary,
            )
            for shard, view in shards
        ]
        standby_notice = None if shards else "This worker is standing by."
        subtitle = self._status.get_readiness_error() or standby_notice
        page = render_page("Live service", results, subtitle, refresh_seconds=PAGE_REFRESH_SECONDS)
        return HTMLResponse(page, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})

    async def post_predict(self, request: Request) -> Response:
        self._access_policy.authorize_request(request)
        # Set on the first request and not at start-up, since it slows the Kafka client's threads.
        sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
        body = await _read_body(request, self._config.max_body_bytes)
        with self._metrics.predict_seconds.time():
            view = self._select_shard(request)
            return await run_in_threadpool(_build_prediction_response, view, body)

    def _build_probe_response(self, error: str | None) -> Response:
        body = {"status": error or "ok", "shards": sorted(self._status.shards)}
        return JSONResponse(body, 503 if error else 200)

    def _select_shard(self, request: Request) -> CommittedShardView:
        shards, requested_shard = self._status.shards, request.query_params.get("shard")
        if requested_shard is None and len(shards) > 1:
            raise HTTPException(400, f"add ?shard= with one of {', '.join(sorted(shards))}")
        view = shards.get(requested_shard or next(iter(shards), ""))
        if view is None:
            raise HTTPException(503, "the requested shard is not assigned to this worker")
        return view


def _build_error_response(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


async def _read_body(request: Request, max_bytes: int) -> bytes:
    size_error = HTTPException(413, f"the body exceeds max_body_bytes = {max_bytes}")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise size_error
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise size_error
    except ClientDisconnect:
        raise HTTPException(400, "the client disconnected before the end of the body") from None
    return bytes(body)


def _build_prediction_response(view: CommittedShardView, body: bytes) -> Response:
    """Return the predictions for a JSON object or array, or an error with the first rejection."""
    outputs = view.predict_records(Messages([body], ["body"]))
    if outputs is None:
        raise HTTPException(404, "/predict is not available during a replay")
    predictions = []
    for output in outputs:
        if isinstance(output, dict):
            rejection = encode({"error": output["message"]} | output)
            status_code = 422 if output["reason"] == NO_KNOWN_FEATURE else 400
            return Response(rejection, status_code, media_type="application/json")
        predictions.append(output)
    content = b",".join(predictions)
    is_array = body.lstrip(_BOM_AND_WHITESPACE).startswith(b"[")
    return Response(b"[%s]" % content if is_array else content, media_type="application/json")
