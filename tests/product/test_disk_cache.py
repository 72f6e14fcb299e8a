import json
import os
import signal

from tests.product.support import refusal, run_command, running
from tests.waiting import wait_for

PROMPT = list(range(5, 155)) * 2


def test_a_killed_server_resumes_from_the_disk_until_the_cache_is_cleared(tiny_qwen3, tmp_path):
    def ask(server, **fields):
        reply = server.complete(PROMPT, 4, temperature=0, **fields)
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].text

    arguments = ("serve", tiny_qwen3, "--served-model-name", "tiny", "--swap-space", "1", "--threads", "1")
    with running(tmp_path, *arguments) as server:
        cached, text = ask(server)
        assert cached == 0
        wait_for(lambda: len(list(tmp_path.glob("home/kv/v1/*/" + "?" * 32))) == 9, "the pages")
        os.kill(server.status()["pid"], signal.SIGKILL)
        server.process.kill()
    (listed,) = json.loads(run_command(tmp_path, "cache", "--json").stdout)["models"]
    assert (listed["name"], listed["files"]) == ("tiny", 9)
    with running(tmp_path, *arguments) as server:
        assert ask(server) == (288, text)
        assert "nothing of 'other'" in refusal(tmp_path, "cache", "clear", "other")
        assert "Cleared" in run_command(tmp_path, "cache", "clear", "tiny").stdout
        assert run_command(tmp_path, "cache").stdout.startswith("0 B in ")
        assert ask(server, cache_salt="another client") == (0, text)
        wait_for(lambda: len(list(tmp_path.glob("home/kv/v1/*/" + "?" * 32))) == 9, "the salted pages")


def test_deleting_a_response_removes_its_pages_from_memory_and_disk(tiny_qwen3, tmp_path):
    def ask(server):
        return server.client.responses.create(model="m", input="secret " * 60, max_output_tokens=2)

    def files():
        return list(tmp_path.glob("home/kv/v1/*/" + "?" * 32))

    with running(tmp_path, "serve", tiny_qwen3, "--threads", "1") as server:
        first, second = ask(server), ask(server)
        pages = first.usage.input_tokens // 32
        wait_for(lambda: len(files()) >= pages > 0, "the pages")
        server.client.responses.delete(first.id)
        assert len(files()) >= pages
        server.client.responses.delete(second.id)
        assert files() == []
        assert ask(server).usage.input_tokens_details.cached_tokens == 0
    assert (tmp_path / "home/kv/CACHEDIR.TAG").exists()
