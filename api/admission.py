"""Limits on concurrent requests. A queued request holds no thread, and a full queue answers 503 at once."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from fastapi import Depends, Request
from starlette.requests import ClientDisconnect

from brainsieve.api.problems import Problem

QUEUE_TIMEOUT_SECONDS = 60
UPLOAD_ROUTES = re.compile(r"POST /v1/studies|PUT /v1/studies/[^/]+/mask|POST /v1/diagnoses/imports")
_EXPORT_ROUTES = re.compile(
    r"(GET|POST) /v1/(export|validation(/report)?)"
    r"|POST /v1/(cohorts|diagnoses/imports|recomputations|tools/[^/]+/runs)"
)
_LIST_ROUTES = re.compile(
    r"GET /v1/(studies|comparison|summary|reasons|studies/[^/]+/(history|similar))"
    r"|POST /v1/(studies/search|summary)"
    r"|GET /v1/readings(/[^/]+(/answers|/export)?)?|POST /v1/readings/[^/]+/studies/search"
)
_DOWNLOAD_ROUTES = re.compile(r"GET /v1/cohorts/[^/]+/zip")
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class ConcurrencyLimit:
    """A first-in, first-out semaphore with a bounded queue, usable from any event loop.

    `description` is a plural noun for the error message, such as "exports".
    """

    description: str
    max_running: int
    max_queued: int
    _tickets: list[object] = field(default_factory=list)

    @asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[None]:
        """Raise a 503 `Problem` if the queue is full, or after `QUEUE_TIMEOUT_SECONDS` in it."""
        ticket, deadline = object(), time.monotonic() + QUEUE_TIMEOUT_SECONDS
        self._tickets.append(ticket)
        try:
            while (index := self._tickets.index(ticket)) >= self.max_running:
                if index >= self.max_running + self.max_queued or time.monotonic() >= deadline:
                    detail = f"the server is at its limit of {self.max_running} concurrent {self.description}"
                    raise Problem(503, detail, {"Retry-After": "5"})
                await asyncio.sleep(_POLL_SECONDS)
            yield
        finally:
            self._tickets.remove(ticket)


class RequestLimits:
    """The concurrency limits of one application."""

    def __init__(self) -> None:
        self.total = ConcurrencyLimit("requests", 1000, 0)
        self.uploads = ConcurrencyLimit("uploads", 16, 128)
        self.exports = ConcurrencyLimit("exports", 4, 32)
        self.downloads = ConcurrencyLimit("cohort downloads", 4, 32)
        self.lists = ConcurrencyLimit("lists of studies", 4, 256)
        self.imaging = ConcurrencyLimit("image operations", 2, 128)

    @asynccontextmanager
    async def admit_request(self, request_line: str) -> AsyncIterator[None]:
        """Hold the slots of a request such as "GET /v1/export", from before its body is read."""
        by_route = {UPLOAD_ROUTES: self.uploads, _EXPORT_ROUTES: self.exports, _LIST_ROUTES: self.lists}
        by_route[_DOWNLOAD_ROUTES] = self.downloads
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.total.acquire_slot())
            for pattern, limit in by_route.items():
                if pattern.fullmatch(request_line):
                    await stack.enter_async_context(limit.acquire_slot())
            yield


async def _yield_imaging_slot(request: Request) -> AsyncIterator[None]:
    async with request.app.state.limits.imaging.acquire_slot():
        if await request.is_disconnected():  # the client disconnected while the request was queued
            raise ClientDisconnect
        yield


# For routes that decode a series. The slot excludes the transfer of both bodies, so a slow client holds none.
IMAGING_SLOT = Depends(_yield_imaging_slot, scope="function")
hold_imaging_slot = asynccontextmanager(_yield_imaging_slot)
