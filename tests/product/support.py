"""The installed command, run as a user would."""

import contextlib
import os
import re
import subprocess
import sys

import httpx
import openai

from tests.waiting import wait_for

COMMAND = [sys.executable, "-P", "-m", "mlxserve"]


def environment_for(folder, extra=None):
    return os.environ | {"MLXSERVE_HOME": str(folder / "home")} | (extra or {})


def run_command(folder, *arguments, environment=None, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=environment_for(folder, environment),
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )


def refusal(folder, *arguments, environment=None):
    """The message of a command that must fail cleanly."""
    result = run_command(folder, *arguments, environment=environment)
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    return message


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        self.url = wait_for(self._announced_url, "the start-up summary")
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        match = re.search(r"Endpoint +(\S+)/v1", self.log)
        return match and match[1]

    @property
    def log(self):
        return self._log_path.read_text()

    def get(self, path):
        # It is plain HTTP, and loading certificates would take most of the time.
        return httpx.get(self.url + path, timeout=60, trust_env=False, verify=False)

    def status(self):
        return self.get("/status").json()["models"][0]

    def wait_until_idle(self):
        wait_for(
            lambda: not any(map(self.status().get, ("running", "waiting", "kv_used_bytes"))), "an idle engine"
        )

    def complete(self, prompt, max_tokens=16, **fields):
        return self.client.completions.create(
            model="any", prompt=prompt, max_tokens=max_tokens, extra_body=fields
        )

    def chat(self, text, stream=False, **fields):
        messages = [{"role": "user", "content": text}]
        return self.client.chat.completions.create(
            model="any", messages=messages, stream=stream, extra_body=fields
        )


@contextlib.contextmanager
def running(folder, *arguments, environment=None, prefix=()):
    log_path = folder / "output.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [*prefix, *COMMAND, *map(str, arguments), "--port", "0"],
            env=environment_for(folder, environment),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        yield Server(process, log_path)
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()
