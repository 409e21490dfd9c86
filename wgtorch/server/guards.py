"""Decides which requests reach the model, and ends those whose client has left."""

from __future__ import annotations

import asyncio
import ipaddress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

UPLOAD_SECONDS = 60


@dataclass(frozen=True)
class Access:
    """`hosts` and `origins` are allowed besides this machine's own, and `*` allows any.

    A server that is not `private` may be called by any of its IP addresses.
    """

    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    private: bool = True
    body_bytes: int = 2**22
    requests: int = 64
    """Those that run and those that wait, together."""


class RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def as_json(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": None}}

    def response(self) -> JSONResponse:
        busy = self.status == HTTPStatus.TOO_MANY_REQUESTS
        return JSONResponse(self.as_json(), self.status, {"Retry-After": "1"} if busy else None)


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access, self._admitted = app, access, 0
        # A page can read a refusal only if that has the headers of CORS too.
        self._for_pages = CORSMiddleware(self._limited, access.origins, ["GET", "POST"], ["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(Headers(scope=scope))
        except RefusalError as refusal:
            return await refusal.response()(scope, receive, send)
        await self._for_pages(scope, receive, send)

    async def _limited(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._require_small(int(Headers(scope=scope).get("content-length", 0)))
            if scope["method"] != "POST":
                return await self._app(scope, receive, send)
            if self._admitted >= self._access.requests:
                problem = "the queue is full: try again, or serve with a larger --max-queue"
                raise RefusalError(HTTPStatus.TOO_MANY_REQUESTS, problem)
            self._admitted += 1
            try:
                await self._while_connected(scope, receive, send)
            finally:
                self._admitted -= 1
        except RefusalError as refusal:
            await refusal.response()(scope, receive, send)

    def _check(self, headers: Headers) -> None:
        """A web site can post to 127.0.0.1, or point its own name there and read the answers."""
        access, host, origin = self._access, headers.get("host", ""), headers.get("origin")
        if not self._is_own(host):
            problem = f"the host {host!r} is not allowed: serve with --allow-host"
            raise RefusalError(HTTPStatus.FORBIDDEN, problem)
        if origin not in (None, f"http://{host}", *access.origins) and "*" not in access.origins:
            problem = f"the origin {origin!r} is not allowed: serve with --allow-origin"
            raise RefusalError(HTTPStatus.FORBIDDEN, problem)

    def _is_own(self, host: str) -> bool:
        allowed = {"localhost", *(each.lower() for each in self._access.hosts)}
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if allowed & {"*", name, host.lower()}:
                return True
            return ipaddress.ip_address(name).is_loopback or not self._access.private
        except ValueError:
            return False

    def _require_small(self, size: int) -> None:
        if size > (most := self._access.body_bytes):
            problem = f"the request is over {most:,} bytes: serve with a larger --max-body"
            raise RefusalError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)

    async def _while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, message = bytearray(), dict[str, Any](more_body=True)
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                while message.get("more_body"):
                    message = dict(await receive())
                    body += message.get("body", b"")
                    self._require_small(len(body))
        except TimeoutError:
            raise RefusalError(HTTPStatus.REQUEST_TIMEOUT, "the request never arrived") from None
        if message["type"] == "http.disconnect":
            return
        # The application hears the body and then nothing, since the disconnection is heard here.
        inbox = asyncio.Queue[Message]()
        inbox.put_nowait({"type": "http.request", "body": bytes(body)})
        work = asyncio.ensure_future(self._app(scope, inbox.get, send))
        left = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()
