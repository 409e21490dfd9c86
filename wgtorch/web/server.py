"""A static server for trying a bundle out. It serves the files of one folder and nothing else."""

from __future__ import annotations

import ipaddress
import socket
import sys
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from wgtorch.errors import WgtorchError, require


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder: Path, host: str = "127.0.0.1", port: int = 8000) -> None:
        require(folder.is_dir(), f"{folder}: no such folder")
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), partial(_Handler, directory=str(folder.resolve())))
        except (OSError, OverflowError, UnicodeError) as error:
            raise WgtorchError(f"cannot serve on {host}, port {port}: {error}") from None

    @property
    def is_private(self) -> bool:
        return ipaddress.ip_address(str(self.server_address[0])).is_loopback

    @property
    def url(self) -> str:
        host = str(self.server_address[0])
        return f"http://{f'[{host}]' if ':' in host else host}:{self.server_port}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # A tab closed in mid-download.
            super().handle_error(request, client_address)


class _Handler(SimpleHTTPRequestHandler):
    server: Server
    # Browsers refuse a module of the wrong type, and Windows' registry often has it wrong.
    extensions_map = {".js": "text/javascript", ".css": "text/css", ".json": "application/json"}  # noqa: RUF012

    def send_head(self) -> Any:
        if self.server.is_private and not _names_this_machine(self.headers.get("Host", "")):
            return self.send_error(HTTPStatus.FORBIDDEN, "Use localhost or an IP address")
        if not self._is_published():
            return self.send_error(HTTPStatus.NOT_FOUND)
        # Times have whole seconds here, and a bundle can be rewritten within one.
        del self.headers["If-Modified-Since"]
        return super().send_head()

    def _is_published(self) -> bool:
        """Not hidden files, listings, or what links lead to outside the folder."""
        try:
            asked = Path(self.translate_path(self.path))
            asked = asked / "index.html" if asked.is_dir() else asked
            parts = [path.relative_to(self.directory).parts for path in (asked, asked.resolve())]
            return asked.is_file() and not any(name.startswith(".") for p in parts for name in p)
        except (OSError, RuntimeError, ValueError):
            return False

    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-cache")
        self.send_header("X-Content-Type-Options", "nosniff")
        super().end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _names_this_machine(header: str) -> bool:
    """A web site can point its own name at 127.0.0.1 to read local servers, but not send these."""
    try:
        name = urlsplit(f"//{header}").hostname or "localhost"
        return name.rpartition(".")[2] == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
