"""From flags, variables and a config file to the settings of each model."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from mlxserve.cli.main import app, own_words
from mlxserve.core.errors import UserError
from mlxserve.core.settings import MemorySettings
from mlxserve.core.units import GIB, MIB
from mlxserve.launcher import serve
from mlxserve.launcher.settings.flags import as_words
from mlxserve.launcher.settings.values import from_keywords
from tests.support import ROOT

VERSION_1 = Path(__file__).with_name("server_v1.toml")


@pytest.fixture
def server_config(monkeypatch):
    """What `mlxserve serve WORDS` would start."""
    started = []
    monkeypatch.setattr(serve, "run_server", lambda config, chat=None: started.append(config) or 0)

    def read(*words, **variables):
        arguments = own_words(["serve", *map(str, words)])
        result = CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return started.pop()

    return read


def engines(server_config):
    return [choice.flags.engine_settings(Path(choice.model)) for choice in server_config.models]


def test_a_version_1_file(server_config):
    found = server_config("--config", VERSION_1)
    assert (found.flags.port, found.flags.memory().limit_bytes) == (9000, 2 * GIB)
    assert [(choice.name, choice.model, choice.idle_seconds) for choice in found.models] == [
        ("small", "maker/small", None),
        ("maker/large-1.5", "maker/large-1.5", 60),
    ]
    assert [(e.quantize_bits, e.max_num_seqs, e.prefix_caching) for e in engines(found)] == [
        (4, 2, True),
        (None, 8, False),
    ]


@pytest.mark.parametrize(("name", "idle_seconds"), [("server", 600), ("agents", 900)])
def test_the_shipped_examples_are_valid(server_config, name, idle_seconds):
    found = server_config("--config", ROOT / "configs" / f"{name}.example.toml")
    assert [choice.idle_seconds for choice in found.models] == [None, idle_seconds]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_and_without_a_version(server_config, tmp_path, encoding):
    text = VERSION_1.read_text().replace("version = 1\n", "").replace("\n", "\r\n")
    (tmp_path / "saved.toml").write_bytes(text.encode(encoding))
    assert server_config("--config", tmp_path / "saved.toml") == server_config("--config", VERSION_1)


def test_flags_win_over_variables_which_win_over_the_file(server_config):
    variables = {"MLXSERVE_PORT": "9001", "MLXSERVE_MAX_NUM_SEQS": "5", "MLXSERVE_NO_WIRE": "1"}
    flags = ["--port", 8000, "--pa-gpu-mem", 3, "--enable-prefix-caching", "--queue-timeout", 7]
    found = server_config("extra", "--config", VERSION_1, *flags, "--kv-idle-timeout", 9, **variables)
    assert found.flags.port == 8000
    assert [choice.name for choice in found.models] == ["extra", "small", "maker/large-1.5"]
    for engine in engines(found):
        assert (engine.max_num_seqs, engine.wire, engine.prefix_caching) == (5, False, True)
        assert engine.memory.kv_bytes == 3 * MIB
        assert (engine.sharing.queue_seconds, engine.sharing.kv_idle_seconds) == (7, 9)


def test_paths_are_relative_to_the_file(server_config, tmp_path):
    (tmp_path / "here" / "model").mkdir(parents=True)
    models = 'a.model = "here/model:Q8_0"\nb.model = "./gone"\nc.model = "x/y"'
    (tmp_path / "c.toml").write_text(f'chat-template = "t.jinja"\n[models]\n{models}')
    found = server_config("--config", tmp_path / "c.toml")
    assert found.flags.chat_template == tmp_path / "t.jinja"
    assert [c.model for c in found.models] == [f"{tmp_path}/here/model:Q8_0", f"{tmp_path}/gone", "x/y"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version = 2\nnovelty = 1", "format version 2"),
        ("prot = 1", "prot is not a setting here. Did you mean port?"),
        ('port = "80"', "port is '80', but it should be a valid integer. Write it without quotes."),
        ("port = true", "port is True"),
        ("port = 70000", "less than or equal to 65535"),
        ("quantize = 3", "'4', '6' or '8'"),
        ('memory-limit = "lots"', "'lots' is not a size"),
        ("queue-timeout = nan", "above 0"),
        ("enforce-eager = false", "cannot be false"),
        ("no-wire = true\nno_wire = false", "set twice"),
        ("port = 1\nhost = “a”", r"It reads 'host = \u201ca\u201d'"),
        ('model = "a/b"', "Give each model a table"),
        ('[[models]]\nmodel = "a/b"', "Give each model a table"),
        ("[models.a]\nport = 1", "models.a.port is not a setting here. It applies to the whole server"),
        ("[models.qwen2.5]", "needs quotes"),
        ('[models.a]\nload = "lazy"', "'pinned' or 'on-demand'"),
        ("[models.a]\nidle-timeout = 5", "never unloads"),
        ('[models.a]\nload = "on-demand"\nidle-timeout = 0', "greater than 0"),
        ("[models.a]\ntemperature = -1", "models.a.temperature: temperature is -1.0. Set it to a number"),
        ("[models.a]\ntop-k = 1.5", "valid integer"),
        ("[models.a]\nmax-tokens = 0", "a whole number from 1"),
        ('[models.a]\nthinking = "false"', "Write it without quotes"),
        ("override-generation-config = { num_beams = 4 }", "cannot set 'num_beams'"),
        ("override-generation-config = { top_p = 2020-01-01 }", "top_p is '2020-01-01'"),
        ("override-generation-config = '{temperature: 1}'", "not a JSON object"),
        ("default-chat-template-kwargs = { messages = 1 }", "cannot set messages"),
        ('default-chat-template-kwargs = { enable_thinking = "no" }', "true or false"),
        ('max-model-len = "32kb"', "max-model-len: '32kb' is not a whole number"),
        ("max-model-len = 1", "greater than or equal to 2"),
        ("kv-cache-memory-bytes = 4096\npa-gpu-mem = 1", "--kv-cache-memory-bytes and --pa-gpu-mem set"),
        ('[models.a]\nmodel = "ollama:a"\nrevision = "v1"', "--revision needs a Hugging Face id"),
    ],
)
def test_a_bad_file(server_config, tmp_path, text, words):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(UserError) as refusal:
        server_config("--config", tmp_path / "bad.toml")
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("words", "setting", "expected"),
    [
        ("--max-model-len 32k", "max_model_len", 32_000),
        ("--max-model-len 32K", "max_model_len", 32_768),
        ("--max-model-len 25.6k", "max_model_len", 25_600),
        ("--max-model-len auto", "max_model_len", None),
        ("--max-model-len -1", "max_model_len", None),
        ("--max-num-batched-tokens 2K", "max_step_tokens", 2048),
        ("--dtype half", "dtype", "float16"),
        ("--dtype bf16", "dtype", "bfloat16"),
        ("--dtype float", "dtype", "float32"),
        ("--kv-cache-memory-bytes 2g", "memory", MemorySettings(kv_bytes=2 * 10**9)),
        ("--kv-cache-memory-bytes 2G", "memory", MemorySettings(kv_bytes=2 * GIB)),
    ],
)
def test_vllms_spellings_as_flags_keys_and_variables(server_config, tmp_path, words, setting, expected):
    flag, value = words.removeprefix("--").split()
    (tmp_path / "c.toml").write_text(f'{flag} = "{value}"')
    for found in (
        server_config("A", *words.split()),
        server_config("A", "--config", tmp_path / "c.toml"),
        server_config("A", **{f"MLXSERVE_{flag.upper().replace('-', '_')}": value}),
    ):
        assert getattr(engines(found)[0], setting) == expected


@pytest.mark.parametrize("count", ["1", "1.5", "lots"])
def test_a_bad_count_names_its_flag(count):
    result = CliRunner().invoke(app, ["serve", "A", "--max-model-len", count])
    assert (result.exit_code, "Invalid value for '--max-model-len'" in result.output) == (2, True)


def test_flags_that_change_nothing_say_what_happens(server_config, tmp_path):
    (notice,) = server_config("A", "--trust-remote-code", "--language-model-only").flags.notices()
    assert notice.startswith("--trust-remote-code changes nothing: a repository's code is never run")
    (tmp_path / "c.toml").write_text("trust-remote-code = false")
    assert server_config("A", "--config", tmp_path / "c.toml").flags.notices() == []


def test_a_revision_changes_the_model_and_not_its_name(server_config, tmp_path):
    (choice,) = server_config("maker/model", "--revision", "v1").models
    assert (choice.name, choice.model) == ("maker/model", "maker/model@v1")
    (tmp_path / "c.toml").write_text('[models]\na = { model = "x/a", revision = "v2" }\nb.model = "x/b"')
    assert [c.model for c in server_config("--config", tmp_path / "c.toml").models] == ["x/a@v2", "x/b"]


def test_request_defaults_are_layered_key_by_key(server_config, tmp_path):
    (tmp_path / "c.toml").write_text(
        """
        override-generation-config = { temperature = 0.1, min_p = 0.2 }
        default-chat-template-kwargs = '{"style": "terse"}'
        [models.a]
        temperature = 1
        top-p = 0.5
        top-k = 7
        max-tokens = 99
        thinking = false
        [models.b]
        """
    )
    a, b = server_config(
        "--config", tmp_path / "c.toml", "--override-generation-config", '{"top_k": 3}'
    ).models
    common = {"min_p": 0.2, "top_k": 3}
    assert a.flags.generation_overrides() == common | {"temperature": 1, "top_p": 0.5, "max_tokens": 99}
    assert b.flags.generation_overrides() == common | {"temperature": 0.1}
    assert a.flags.template_variables() == {"style": "terse", "enable_thinking": False}
    assert b.flags.template_variables() == {"style": "terse"}


def test_settings_survive_being_written_as_a_command_line(server_config):
    """As `service install`, `bench` and the Python API write them."""
    prompt = '--Say "hi",\n$HOME = é'
    keywords = {"system_prompt": prompt, "max_model_len": "32K", "kv_cache_memory_bytes": "1g", "top_k": 5}
    keywords |= {"override_generation_config": {"top_p": 0.5}, "thinking": False, "dtype": "half"}
    given = from_keywords(keywords | {"revision": "v1", "trust_remote_code": True})
    flags = server_config(*as_words(given), "--", "maker/model").flags
    assert {name: getattr(flags, name) for name in given} == given
    assert (flags.system_prompt, flags.generation_overrides()) == (prompt, {"top_p": 0.5, "top_k": 5})
    assert server_config(*as_words({"system_prompt": ""}), "A").flags.system_prompt == ""


def test_a_bad_variable_is_named(server_config):
    with pytest.raises(UserError, match="MLXSERVE_THREADS is 'many'"):
        server_config("A", MLXSERVE_THREADS="many")


@pytest.mark.parametrize(
    "words",
    [
        "A B --served-model-name a b --no-wire",
        "A --served-model-name a B --served-model-name b",
        "--served-model-name a --served-model-name b A B",
    ],
)
def test_a_name_for_each_model(server_config, words):
    assert [(c.name, c.model) for c in server_config(*words.split()).models] == [("a", "A"), ("b", "B")]


@pytest.mark.parametrize(
    ("words", "fault"),
    [("A A", "2 models are named 'A'"), ("--served-model-name a A B", "one for each")],
)
def test_names_that_do_not_tell_models_apart(server_config, words, fault):
    with pytest.raises(UserError, match=fault):
        server_config(*words.split())
