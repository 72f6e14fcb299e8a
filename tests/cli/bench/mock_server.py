"""An OpenAI endpoint on loopback whose tokens are words, with the quirks of real ones to switch on."""

import contextlib
import itertools
import json
import operator
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

WAIT_SECONDS = 30
BOS_TOKENS = 1


class MockServer(ThreadingTCPServer):
    """Not an HTTPServer, whose look-up of its own name can take many seconds on a Mac."""

    daemon_threads = True
    # macOS resets the connections that overflow the queue, where Linux lets them try again.
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.cards = [{"id": "mock"}]
        self.key = None
        self.chat_only = False
        self.strict = False
        self.sends_usage = True
        self.chunk_tokens = 1
        self.stops_after = None
        self.context_tokens = None
        self.cuts_prompts_to = None
        self.cached_share = None
        self.fails_from_tokens = None
        self.hangs = False
        self.keeps_prompts = 1
        self.prompts = []
        self.requests = []
        self.senders = []
        self.read_tokens = 0


def _shared(words, old):
    return sum(itertools.takewhile(bool, map(operator.eq, words, old)))


class _Handler(BaseHTTPRequestHandler):
    timeout = WAIT_SECONDS

    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self._send(401, {"error": {"message": "Wrong key"}})
        if self.path == "/status":
            return self._send(200, {"requests": {"open": 0}})
        self._send(200, {"data": self.server.cards})

    def do_POST(self):
        server, is_chat = self.server, self.path == "/v1/chat/completions"
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if server.chat_only and not is_chat:
            return self._send(404, {"detail": "Not Found"})
        if server.strict and "ignore_eos" in body:
            return self._send(400, {"error": {"message": "Unrecognized request argument: ignore_eos"}})
        prompt = body["messages"][0]["content"] if is_chat else body["prompt"]
        words = (prompt if isinstance(prompt, str) else " ".join(prompt)).split()[: server.cuts_prompts_to]
        if server.context_tokens and len(words) > server.context_tokens:
            return self._send(400, {"error": {"message": "the request exceeds the available context size"}})
        if server.fails_from_tokens and len(words) >= server.fails_from_tokens:
            return self._send(500, {"error": "Out of memory"})
        if server.hangs:
            return self.rfile.read(1)
        cached = max((_shared(words, old) for old in server.prompts), default=0)
        if server.cached_share:
            cached = int(len(words) * server.cached_share)
        server.prompts = [*server.prompts, words][-server.keeps_prompts :]
        server.read_tokens += len(words) - cached
        server.requests.append(body)
        server.senders.append(self.headers["Authorization"])
        tokens = min(body["max_tokens"], server.stops_after or body["max_tokens"])
        self.send_response(200)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self._stream(is_chat, len(words) + BOS_TOKENS, cached, tokens)

    def _stream(self, is_chat, prompt_tokens, cached, tokens):
        self.wfile.write(b": keepalive\n\n")
        if is_chat:
            self._event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for sent in range(0, tokens, self.server.chunk_tokens):
            text = " again" * min(self.server.chunk_tokens, tokens - sent)
            choice = {"delta": {"content": text}} if is_chat else {"text": text}
            is_last = sent + self.server.chunk_tokens >= tokens
            self._event({"choices": [choice | {"finish_reason": "length" if is_last else None}]})
        if self.server.sends_usage:
            usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
            self._event(
                {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}}
            )
        self.wfile.write(b"data: [DONE]\n\n")

    def _event(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def _send(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass
