"""A bare `serve` and the commands around it, on real processes."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import ollama
import openai
import pytest

from tests import to_gguf
from tests.catalog.support import add_to_ollama, ollama_layer
from tests.mock_hub import mock_hub
from tests.product.support import refusal, run_command, running
from tests.tiny_vision import picture
from tests.waiting import wait_for

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def library(tmp_path_factory, tiny_qwen3, vision_models):
    """A server with a model of Ollama's and one of LM Studio's, and a hub with one more."""
    folder = tmp_path_factory.mktemp("library")
    weights = to_gguf.convert(tiny_qwen3, folder / "tiny.gguf", "Q8_0")
    add_to_ollama(folder / "ollama", "registry.ollama.ai/library/mine/latest", weights.read_bytes())
    shutil.copytree(vision_models("qwen3-vl"), folder / ".lmstudio" / "models" / "maker" / "seeing")
    (broken := folder / "broken").mkdir()
    (broken / "config.json").write_text('{"model_type": "unknown"}')
    with mock_hub({"maker/tiny": tiny_qwen3, "maker/broken": broken}, folder) as hub:
        environment = hub.environment | {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "ollama")}
        with running(folder, "serve", "--allow-pull", environment=environment) as server:
            server.folder, server.environment = folder, environment
            server.run = lambda *words, **more: run_command(folder, *words, environment=environment, **more)
            server.port = ("--port", server.url.rpartition(":")[2])
            yield server


def states(server):
    return {each["id"]: each["state"] for each in server.get("/v1/models").json()["data"]}


def test_models_load_on_demand_and_stop_unloads_them(library):
    assert states(library) == {"mine:latest": "unloaded", "maker/seeing": "unloaded"}
    library.client.chat.completions.create(model="mine", messages=HELLO, max_tokens=2)
    assert states(library) == {"mine:latest": "ready", "maker/seeing": "unloaded"}
    assert "completion, tools, vision" in library.run("ps").stdout
    assert library.run("stop", "mine").stdout == "mine is unloaded.\n"
    assert "route=/models/unload" in library.run("logs").stdout
    assert states(library)["mine:latest"] == "unloaded"
    with pytest.raises(openai.NotFoundError, match="mine:latest"):
        library.client.chat.completions.create(model="yours", messages=HELLO)


def test_run_attaches_and_answers_a_pipe_about_an_image_once(library):
    picture(0, 128, 96).save(library.folder / "a.png")
    schema = json.dumps({"enum": ["yes"]})
    words = (
        "run",
        "maker/seeing",
        "Is it?",
        "--image",
        "a.png",
        "--format",
        schema,
        "--system-prompt",
        "Say.",
    )
    result = library.run(*words, *library.port, input="A picture.")
    assert (result.returncode, result.stdout.strip()) == (0, '"yes"')
    assert states(library)["maker/seeing"] == "ready"
    assert (
        "reads only text"
        in library.run("run", "mine", "Is it?", "--image", "a.png", *library.port, input="").stderr
    )


def test_a_download_appears_without_a_restart_and_rm_deletes_it(library):
    with ollama.Client(library.url) as client:
        with pytest.raises(ollama.ResponseError, match="not supported"):
            client.pull("maker/broken")
        assert [each.status for each in client.pull("maker/tiny", stream=True)][-1] == "success"
        assert client.chat("maker/tiny", HELLO, options={"num_predict": 2}).eval_count == 2
    assert "broken" not in library.run("ls").stdout
    shown = json.loads(library.run("show", "maker/tiny", "--json").stdout)
    assert (shown["architecture"], shown["runner"], shown["context_tokens"]) == ("qwen3", "paged", 2048)
    assert "mlxserve stop maker/tiny" in library.run("rm", "maker/tiny", "--yes").stderr
    library.run("stop", "maker/tiny")
    assert library.run("rm", "maker/tiny", "--yes").returncode == 0
    assert "maker/tiny" not in states(library)


@pytest.mark.parametrize(
    ("model", "cause"),
    [("mine", "belongs to Ollama"), ("maker/seeing", "belongs to LM Studio"), ("tiny.gguf", "is a path")],
)
def test_rm_touches_nothing_of_anothers(library, model, cause):
    assert cause in refusal(library.folder, "rm", model, "--yes", environment=library.environment)
    assert set(states(library)) == {"mine:latest", "maker/seeing"}
    assert (library.folder / "tiny.gguf").exists()


def test_a_missing_disk_costs_only_its_own_models(library):
    store = library.folder / "ollama"
    store.rename(away := library.folder / "away")
    assert list(states(library)) == ["maker/seeing"]
    away.rename(store)
    assert (
        library.client.completions.create(model="mine", prompt="a", max_tokens=1).usage.completion_tokens == 1
    )


def test_a_changed_modelfile_is_noticed(library):
    store = library.folder / "ollama"
    system = ollama_layer(store, b"Be brief.", "application/vnd.ollama.image.system")
    manifest = store / "manifests/registry.ollama.ai/library/mine/latest"
    values = json.loads(manifest.read_bytes())
    manifest.write_text(json.dumps(values | {"layers": [*values["layers"], system]}))
    states(library)
    assert httpx.post(f"{library.url}/api/show", json={"model": "mine"}).json()["system"] == "Be brief."


def test_run_does_not_attach_without_the_adapter_that_a_variable_names(library):
    environment = library.environment | {"MLXSERVE_ADAPTER_PATH": str(library.folder / "absent")}
    result = run_command(
        library.folder, "run", "mine", "Hi", *library.port, environment=environment, input=""
    )
    assert (result.returncode, "--adapter-path" in result.stderr) == (1, True)


@pytest.mark.slow
def test_a_configured_model_waits_for_its_disk_and_stop_outlasts_keep_alive(tmp_path, tiny_qwen3):
    paths = {"here": tiny_qwen3, "away": tmp_path / "disk" / "model"}
    tables = (f'[models.{name}]\nmodel = "{path}"\nload = "on-demand"\n' for name, path in paths.items())
    (config := tmp_path / "config.toml").write_text("version = 1\n" + "".join(tables))
    with running(tmp_path, "serve", "--config", config) as server:
        with pytest.raises(openai.NotFoundError, match="Connect its disk"):
            server.client.chat.completions.create(model="away", messages=HELLO)
        shutil.copytree(tiny_qwen3, tmp_path / "coming" / "model").parent.rename(tmp_path / "disk")
        wait_for(lambda: "away" in states(server), "the disk")
        body = {"model": "away", "prompt": "a", "keep_alive": -1, "max_tokens": 1900, "ignore_eos": True}
        with httpx.stream("POST", f"{server.url}/api/generate", json=body, timeout=60) as stream:
            next(lines := stream.iter_lines())
            assert httpx.post(f"{server.url}/models/unload", json={"model": "away"}).is_success
            assert json.loads(list(lines)[-1])["eval_count"] == 1900
        wait_for(lambda: states(server)["away"] == "unloaded", "the unloading")


def test_sighup_changes_keys_and_models_and_lets_open_requests_finish(tmp_path, tiny_qwen3):
    config = tmp_path / "config.toml"

    def write(key, name, more=""):
        config.write_text(
            f'version = 1\n[keys]\nann = "{key}"\n[models.{name}]\nmodel = "{tiny_qwen3}"\n{more}'
        )

    write("old-key", "first")
    with running(tmp_path, "serve", "--config", config) as server, ThreadPoolExecutor() as pool:

        def post(key, model, **fields):
            body, headers = {"model": model, "messages": HELLO} | fields, {"Authorization": f"Bearer {key}"}
            return httpx.post(f"{server.url}/v1/chat/completions", json=body, headers=headers, timeout=60)

        def reload(sign):
            server.process.send_signal(signal.SIGHUP)
            wait_for(lambda: sign in server.log, "the reload")

        config.write_text("version = [")
        reload("nothing has changed")
        config.write_text('version = 1\n[keys]\nann = "old-key"')
        reload("It names no model")
        write("new-key", "first", 'max-model-len = "32k"')  # which only the engine can refuse
        reload("nothing has changed. first could not be loaded")
        assert httpx.get(f"{server.url}/health").status_code == 200
        long = pool.submit(post, "old-key", "first", max_tokens=1900, ignore_eos=True)
        status = {"url": f"{server.url}/status", "headers": {"Authorization": "Bearer old-key"}}
        wait_for(lambda: httpx.get(**status).json()["requests"]["open"], "the request")
        write(
            "new-key",
            "second",
            'aliases = ["other"]\nmax-tokens = 3\nload = "on-demand"\nidle-timeout = "10m"\n',
        )
        reload("was read again")
        assert long.result().json()["usage"]["completion_tokens"] == 1900
        assert post("old-key", "second").status_code == 401
        reply = post("new-key", "other:latest", ignore_eos=True).json()
        assert (reply["model"], reply["usage"]["completion_tokens"]) == ("second", 3)
        assert run_command(tmp_path, "stop").returncode == 0
        assert server.process.wait(20) == 0
