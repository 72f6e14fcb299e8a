"""A SOCKS5 proxy (RFC 1928 and 1929) on loopback, which connects only to loopback."""

import contextlib
import select
import socket
import socketserver
import threading

NO_AUTHENTICATION, PASSWORD = 0, 2
IPV4 = 1


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        if self.server.hangs_up:
            self.request.recv(64)
            return
        self.read(1)
        method = PASSWORD if PASSWORD in self.read_counted() else NO_AUTHENTICATION
        self.request.sendall(bytes([5, method]))
        if method == PASSWORD:
            self.read(1)
            self.server.logins.add((self.read_counted(), self.read_counted()))
            self.request.sendall(b"\1\0")
        host = socket.inet_ntoa(self.read(4)) if self.read(4)[3] == IPV4 else self.read_counted().decode()
        port = int.from_bytes(self.read(2))
        self.server.targets.add(f"{host}:{port}")
        with socket.create_connection(("127.0.0.1", port)) as target, contextlib.suppress(ConnectionError):
            self.request.sendall(bytes([5, 0, 0, IPV4]) + bytes(6))
            other = {self.request: target, target: self.request}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

    def read(self, count):
        return self.request.recv(count, socket.MSG_WAITALL)

    def read_counted(self):
        return self.read(self.read(1)[0])


@contextlib.contextmanager
def socks_proxy():
    """Yields a server with its `address`, and the `targets` and `logins` that it has been given."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.hangs_up, server.targets, server.logins = True, False, set(), set()
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
