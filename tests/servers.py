"""Servers on loopback, for the tests and the benchmarks: HTTP with byte ranges, and a proxy."""

import contextlib
import functools
import http.server
import os
import select
import socket
import threading
import time
from urllib.parse import urlsplit


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        time.sleep(server.delay)
        if status := server.intercept(self):
            return None if status is True else self.send_error(status)
        path = self.translate_path(self.path)
        if not os.path.isfile(path):
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        with open(path, "rb") as stream:
            return self.send_file(stream, os.fstat(stream.fileno()))

    @property
    def span(self):
        """The requested byte range, or None for the whole file."""
        if header := self.server.ranges and self.headers.get("Range"):
            first, last = map(int, header.removeprefix("bytes=").split("-"))
            return range(first, last + 1)
        return None

    def send_file(self, stream, status):
        span = range(status.st_size)
        if self.span:
            span = span[self.span.start : self.span.stop]
            if not span:
                return self.send_error(416)
        self.send_response(206 if self.span else 200)
        self.send_header("Content-Length", str(len(span)))
        if self.server.tags:
            self.send_header("ETag", f'"{status.st_mtime_ns}"')
        if self.span:
            self.send_header("Content-Range", f"bytes {span[0]}-{span[-1]}/{status.st_size}")
        self.end_headers()
        if self.command == "GET" and span:
            size = min(len(span), self.server.max_response_bytes)
            self.close_connection |= size < len(span)
            self.server.sent.append(size)
            self.connection.sendfile(stream, span.start, size)
        return None

    def answer(self, status, body=b"", **headers):
        """Send a response from `intercept`, which must return the result."""
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)
        return True

    def log_message(self, *arguments):
        pass


class Proxy(Handler):
    """Forwards every request to the loopback port `server.target`, whatever host it names."""

    def do_GET(self):
        self.server.sent.append(self.headers["Proxy-Authorization"])
        path = urlsplit(self.path)._replace(scheme="", netloc="").geturl()
        self.relay_bytes(f"GET {path} HTTP/1.0\r\n".encode() + bytes(self.headers))

    def do_CONNECT(self):
        self.server.sent.append(self.headers["Proxy-Authorization"])
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        self.relay_bytes(b"")

    def relay_bytes(self, first):
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            upstream.sendall(first)
            other = {upstream: self.connection, self.connection: upstream}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256
    delay = 0  # seconds added to each request
    max_response_bytes = 1 << 62  # bytes of a file
    ranges = True
    tags = True

    def intercept(self, request):
        """Return an error status, True after `request.answer`, or None to serve the file."""

    def handle_error(self, request, address):
        """A client may disconnect at any time."""


@contextlib.contextmanager
def serving(directory, handler=Handler, tls=None):
    with Server(("127.0.0.1", 0), functools.partial(handler, directory=str(directory))) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url, server.sent = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
