"""The socket, and uvicorn on it."""

from __future__ import annotations

import ipaddress
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import uvicorn

from wgtorch.errors import WgtorchError
from wgtorch.server.api import application
from wgtorch.server.guards import Access
from wgtorch.tasks.generation.generator import Generator
from wgtorch.tasks.pipeline import Pipeline

_LAST_SECONDS = 2
"""What replies are given to end in, once the server is told to stop."""


class Server:
    """It listens from the start, so that a port in use is known before the model is compiled."""

    def __init__(self, host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, port), family=family)
        except (OSError, OverflowError, UnicodeError, TypeError) as error:
            raise WgtorchError(f"cannot serve on {host}, port {port}: {error}") from None
        # Each token is sent as it comes. Connections inherit this.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, port = self._socket.getsockname()[:2]
        self.is_private = ipaddress.ip_address(address).is_loopback
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        self._host = host
        self._running: uvicorn.Server | None = None

    def serve(self, model: Generator | Pipeline, name: str, access: Access) -> None:
        """Until Ctrl-C, or `stop`."""
        access = replace(access, hosts=(*access.hosts, self._host), private=self.is_private)
        with ThreadPoolExecutor(model.batch if isinstance(model, Generator) else 1) as pool:
            config = uvicorn.Config(
                application(model, name, pool, access),
                log_level="warning",
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=_LAST_SECONDS,
            )
            self._running = uvicorn.Server(config)
            self._running.run([self._socket])

    def stop(self) -> None:
        if self._running:
            self._running.should_exit = True

    def close(self) -> None:
        self._socket.close()
