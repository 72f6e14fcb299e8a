"""A scripted OpenAI endpoint on loopback."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

WAIT_SECONDS = 30
DONE = b"data: [DONE]\n\n"
HANG = object()
"""A step that sends nothing more, and waits for the client to close the connection."""


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": None}]}


def ending(reason="stop"):
    usage = {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100}
    finish = {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
    return [finish, {"choices": [], "usage": usage}, DONE]


def says(text):
    return [delta(role="assistant", content=""), delta(content=text), *ending()]


def error(message, code=None):
    return {"error": {"message": message, "type": "invalid_request_error", "code": code}}


class MockEndpoint(ThreadingTCPServer):
    """Each request takes the next reply: (status, body), or a list of events, bytes, gates and HANG.

    It is no HTTPServer, which looks up its own name as it starts. That can take half a minute on a Mac.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.server_port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {"data": [{"id": "first", "max_model_len": 1000}, {"id": "second"}]}
        self.replies = []
        self.requests = queue.Queue()
        self.authorization = None
        self.client_left = threading.Event()

    def next_request(self):
        return self.requests.get(timeout=WAIT_SECONDS)

    def next_messages(self):
        return [(message["role"], message["content"]) for message in self.next_request()["messages"]]


class _Handler(BaseHTTPRequestHandler):
    timeout = WAIT_SECONDS

    def do_GET(self):
        self.server.authorization = self.headers["Authorization"]
        self._send(*((200, self.server.models) if self.path == "/v1/models" else (404, error("No route"))))

    def do_POST(self):
        if self.path != "/v1/chat/completions":
            return self._send(404, error("No route"))
        reply = self.server.replies.pop(0) if self.server.replies else says("Fine.")
        self.server.requests.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if isinstance(reply, tuple):
            return self._send(*reply)
        if reply != [HANG]:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
        for step in reply:
            self._play(step)

    def _play(self, step):
        if step is HANG:
            self.rfile.read(1)
            self.server.client_left.set()
        elif isinstance(step, threading.Event):
            step.wait(WAIT_SECONDS)
        elif isinstance(step, bytes):
            self.wfile.write(step)
        else:
            self.wfile.write(f"data: {json.dumps(step, ensure_ascii=False)}\n\n".encode())

    def _send(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *arguments):
        pass
