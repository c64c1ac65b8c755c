"""ASGI middleware for authentication, request size and concurrency limits, and security headers.

FastAPI reads the whole body before it runs a route's dependencies. Middleware can reject an unauthenticated
upload before any of it is stored, and protects every route that is not listed as public.
"""

import asyncio
import logging
import time
from contextlib import nullcontext

from sqlalchemy import Engine
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from brainsieve.api import problems
from brainsieve.api.admission import UPLOAD_ROUTES, RequestLimits
from brainsieve.api.auth import require_role
from brainsieve.api.problems import Problem
from brainsieve.db.admin import keys

MAX_JSON_BYTES = 1_000_000
STALL_TIMEOUT_SECONDS = 120
_MULTIPART_OVERHEAD_BYTES = 4096  # multipart overhead allowed in addition to the file
_PUBLIC_PATHS = {"/", "/review", "/docs", "/favicon.ico", "/healthz", "/readyz", "/openapi.json"}
# Read-only, even with POST.
_READ_ONLY_PATHS = {
    "/v1/studies/search",
    "/v1/export",
    "/v1/summary",
    "/v1/validation",
    "/v1/validation/report",
}
_STATIC_PATH_PREFIX = "/review/"  # scripts and styles; the pages fetch their data from /v1 with a key

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob: data:; "
        "connect-src 'self'; font-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

logger = logging.getLogger(__name__)


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, engine: Engine, limits: RequestLimits, max_upload_bytes: int) -> None:
        self.app = app
        self.engine = engine
        self.limits = limits
        self.max_upload_bytes = max_upload_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start_time = time.perf_counter()
        status = None

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            try:
                async with asyncio.timeout(STALL_TIMEOUT_SECONDS):
                    await send(message)
            except TimeoutError:  # the client has stopped reading, and would hold its slots indefinitely
                raise ClientDisconnect from None

        try:
            receive_with_limit = await self._check_request(scope, receive)
            request_line = f"{scope['method']} {scope['path']}"
            async with (
                nullcontext() if _is_public(scope["path"]) else self.limits.admit_request(request_line)
            ):
                await self.app(scope, receive_with_limit, send_with_headers)
        except ClientDisconnect:
            return
        except Exception as error:
            if status is not None:
                raise  # the server drops the connection, so the client detects a truncated export
            await problems.build_error_response(error)(scope, receive, send_with_headers)
        # Log the route's template, because a path or query may contain a patient ID.
        route = getattr(scope.get("route"), "path", "-")
        level = logging.DEBUG if scope["method"] == "GET" and status == 200 else logging.INFO
        elapsed_ms = 1000 * (time.perf_counter() - start_time)
        logger.log(level, "%s %s %s in %.0f ms", scope["method"], route, status, elapsed_ms)

    async def _check_request(self, scope: Scope, receive: Receive) -> Receive:
        """Check the API key and Content-Length. Return a `receive` that enforces the size limit."""
        headers = Headers(scope=scope)
        path, method = scope["path"], scope["method"]
        if not _is_public(path):
            key = await run_in_threadpool(self._authenticate, headers.get("authorization", ""))
            require_role(key, "read" if method in ("GET", "HEAD") or path in _READ_ONLY_PATHS else "submit")
            scope.setdefault("state", {})["key"] = key

        if UPLOAD_ROUTES.fullmatch(f"{method} {path}"):
            max_bytes = self.max_upload_bytes + _MULTIPART_OVERHEAD_BYTES
            error_detail = f"an upload may hold {self.max_upload_bytes / 1e6:g} MB (BRAINSIEVE_MAX_UPLOAD_MB)"
        else:
            max_bytes, error_detail = MAX_JSON_BYTES, f"a request's body may hold {MAX_JSON_BYTES / 1e6:g} MB"
        if int(headers.get("content-length", 0)) > max_bytes:
            raise Problem(413, error_detail)
        received_bytes, is_body_complete = 0, False

        async def receive_with_limit() -> Message:
            nonlocal received_bytes, is_body_complete
            try:
                async with asyncio.timeout(None if is_body_complete else STALL_TIMEOUT_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise Problem(408, f"no more of the request came for {STALL_TIMEOUT_SECONDS} s") from None
            is_body_complete = not message.get("more_body")
            received_bytes += len(message.get("body", b""))
            if received_bytes > max_bytes:
                raise Problem(413, error_detail)
            return message

        return receive_with_limit

    def _authenticate(self, authorization: str) -> keys.Key:
        challenge = {"WWW-Authenticate": "Bearer"}
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise Problem(401, "send a key in the header `Authorization: Bearer KEY`", challenge)
        with self.engine.connect() as connection:
            key = keys.find_key(connection, secret.strip())
        if key is None:
            raise Problem(401, "the key is unknown or revoked", challenge)
        return key


def _is_public(path: str) -> bool:
    return path in _PUBLIC_PATHS or path.startswith(_STATIC_PATH_PREFIX)
