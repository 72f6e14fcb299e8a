"""Rewrites a command line that was written for vLLM into one of ours.

Each of vLLM's flags is ours too, or is translated, or is left out with a line that says what happens instead,
or is refused because leaving it out would change the replies or who can read them.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mlxserve.core.errors import UserError
from mlxserve.launcher.settings.flag_values import parse_object

_COMMANDS = (["run"], ["serve"], ["plan"], ["service", "install"])
_FLAG = re.compile(r"(--[a-z][\w-]*|-[a-zA-Z]+)(\.[^=]+)?(?:=(.*))?", re.DOTALL)
_YAML = re.compile(r"\.ya?ml$")
_OTHER_NAMES = {
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-pp": "--pipeline-parallel-size",
    "-O": "--compilation-config",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "--device-memory-utilization": "--gpu-memory-utilization",
}
_VARIABLES = {"--download-dir": "HF_HUB_CACHE", "--hf-token": "HF_TOKEN"}
# Whole names that no table here holds, some of which are also the start of another flag.
_NEVER_SHORT = (
    *("--config", "--model", "--machine", "--json", "--help", "--isq", "--max-seqs"),
    *("--rope-scaling", "--rope-theta", "--speculative-model"),
)
_NOT_A_DRAFT_MODEL = re.compile(r"(?i)^\[?ngram\]?$|eagle|medusa|speculator")
"""Matches vLLM's names for n-grams, and the names of heads that need the large model's hidden states."""
_NEUTRAL_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
# Their values are JSON objects, which vLLM also takes key by key, as in --hf-overrides.rope_theta 1e6.
_OBJECTS = ("--hf-overrides", "--override-generation-config", "--default-chat-template-kwargs")

# What happens instead, and the flags for which it does. One with `=VALUE` is harmless with that value only.
_WITHOUT_EFFECT = {
    "kernels and graphs are chosen for this machine": (
        "compilation-config *cudagraph* cuda-graph-sizes max-seq-len-to-capture optimization-level "
        "performance-mode attention-config *-backend kernel-config enable-flashinfer-autotune "
        "disable-custom-all-reduce disable-cascade-attn async-scheduling* num-scheduler-steps "
        "use-v2-block-manager device device-ids model-impl enforce-eager structured-outputs-config "
        "stream-interval numa-bind* additional-config ray-*"
    ),
    "prompts are always prefilled in chunks, which are sized by time": (
        "enable-chunked-prefill long-prefill-token-threshold* max-num-partial-prefills "
        "max-long-partial-prefills max-num-scheduled-tokens"
    ),
    "the server sizes the drafts": "num-speculative-tokens ngram-prompt-lookup-*",
    "the engine always has a process of its own": "disable-frontend-multiprocessing",
    "/status and /metrics always show the load": "enable-server-load-tracking",
    "clients take turns, and a request's priority is always obeyed": "scheduling-policy",
    "the memory budget lays out the cache, and spills it to the disk": (
        "cpu-offload-* offload-* kv-offloading-* num-gpu-blocks-override preemption-mode *mamba-* "
        "prefix-caching-hash-algo disable-hybrid-kv-cache-manager calculate-kv-scales enable-sleep-mode "
        "kv-sharing-fast-prefill"
    ),
    "one copy of the model serves every request, and only --tensor-parallel-size splits it": (
        "data-parallel-size pipeline-parallel-size decode-context-parallel-size api-server-count "
        "enable-eplb eplb-config enable-dbo dbo-* max-parallel-loading-workers"
    ),
    "the model's own files say how it is stored (to quantise it while loading, give --quantize)": (
        "quantization load-format config-format tokenizer-mode safetensors-* model-loader-extra-config "
        "use-tqdm-on-load ignore-patterns chat-template-content-format"
    ),
    "the model's own files say whether it generates, embeds or ranks": (
        "task=score task=auto task=generate task=embed runner=auto runner=generate runner=pooling "
        "convert=auto convert=none convert=embed generation-config=auto"
    ),
    "images are in the memory budget, and --image-max-tokens and --language-model-only limit them": (
        "limit-mm-per-prompt mm-* skip-mm-profiling disable-mm-preprocessor-cache media-io-kwargs "
        "disable-chunked-mm-input"
    ),
    "images come within a request, and are never fetched": "allowed-local-media-path allowed-media-domains",
    "a repository's code is never run": "trust-remote-code code-revision",
    "the log has a line for each request, and never its text": (
        "enable-log-* disable-log-* max-log-len log-level uvicorn-log-level disable-uvicorn-access-log "
        "disable-access-log-for-endpoints log-error-stack"
    ),
    "replies have this already": (
        "enable-prompt-tokens-details enable-request-id-headers response-role=assistant "
        "logprobs-mode=raw_logprobs"
    ),
    "a request can always ask for up to 20": "max-logprobs",
    "there are no such pages": "disable-fastapi-docs enable-offline-docs",
    "--allowed-origins alone says which pages may call": "allow-credentials allowed-methods allowed-headers",
}
_STAYS_ON = {
    "--no-enable-auto-tool-choice": "calls are read whenever a request offers tools",
    "--no-enable-reasoning": "reasoning is always split from the answer",
}
# The remedy, and the flags for which it is one.
_REFUSED = {
    "Put a proxy with TLS in front of the server.": "ssl-* enable-ssl-refresh",
    "Give a model one adapter with --adapter-path FOLDER.": "*lora*",
    "Put that tokenizer's files in the model's folder.": "tokenizer tokenizer-revision",
    "Give the values with --override-generation-config.": "generation-config",
    "Give the changes with --hf-overrides.": "hf-config-path",
    "Listen with --host and --port.": "uds",
    "It would change the replies, so leave it out only if your clients can do without.": (
        "middleware *-plugin logits-processors logprobs-mode response-role task runner convert "
        "*pooler-config enable-force-include-usage return-tokens-as-token-ids tool-server "
        "exclude-tools-when-tool-choice-none disable-sliding-window skip-tokenizer-init enable-prompt-embeds"
    ),
}


@dataclass
class CommandLine:
    """A command line of ours, with what else the original asked for."""

    words: list[str]
    notices: list[str] = field(default_factory=list)
    """Lines for the log."""
    variables: dict[str, str] = field(default_factory=dict)
    """Environment variables to set."""


def from_vllm(words: list[str], own_flags: set[str]) -> CommandLine:
    """Rewrite the words after the program's name. `own_flags` are those that `serve` takes itself."""
    command = next((each for each in _COMMANDS if words[: len(each)] == each), None)
    if command is None:
        return CommandLine(words)
    end = words.index("--") if "--" in words else len(words)
    models, flags = _split(words[len(command) : end])
    for flag in flags:
        flag.name = _in_full(flag, own_flags)
    for file in [
        each for each in flags if each.name == "--config" and _YAML.search("".join(each.values[:1]))
    ]:
        flags.remove(file)
        typed = {each.name for each in flags} | ({"--model"} if models else set())
        flags += (each for each in _read_yaml(file.value()) if each.name not in typed)
    for flag in [each for each in flags if each.name == "--model"]:
        models += [flag.value()] if flag.value() not in models else []
        flags.remove(flag)
    rewriter = _Rewriter(models, flags, own_flags)
    return CommandLine(
        [*command, *models, *rewriter.words(), *words[end:]], rewriter.notices, rewriter.variables
    )


@dataclass
class _Flag:
    """A flag, with the words up to the next one."""

    name: str
    keys: tuple[str, ...] = ()
    """The path into a JSON object that follows the name."""
    attached: str | None = None
    """What follows an equals sign."""
    following: list[str] = field(default_factory=list)

    @property
    def values(self) -> list[str]:
        return self.following if self.attached is None else [self.attached, *self.following]

    def value(self) -> str:
        if len(self.values) != 1:
            raise UserError(f"{self.name} takes one value. Put the MODELs first, and any JSON in quotes.")
        return self.values[0]

    def as_object(self) -> dict[str, Any]:
        if not self.keys:
            return parse_object(self.name, self.value())
        try:
            value = json.loads(self.value())
        except ValueError:
            value = self.value()
        for key in reversed(self.keys[1:]):
            value = {key: value}
        return {self.keys[0]: value}

    def words(self) -> list[str]:
        return [self.name if self.attached is None else f"{self.name}={self.attached}", *self.following]


def _split(words: list[str]) -> tuple[list[str], list[_Flag]]:
    """Return the words before the first flag, and the flags."""
    leading: list[str] = []
    flags: list[_Flag] = []
    for word in words:
        is_value = bool(flags) and not flags[-1].values and flags[-1].name in ("--api-key", "--system-prompt")
        match = _FLAG.fullmatch(re.sub(r"^-O=?(?=\d$)", "--optimization-level=", word))
        if match is None or is_value:
            (flags[-1].following if flags else leading).append(word)
        else:
            name = match[1].replace("_", "-")
            flags.append(
                _Flag(_OTHER_NAMES.get(name, name), tuple((match[2] or "").split(".")[1:]), match[3])
            )
    return leading, flags


def _in_full(flag: _Flag, own_flags: set[str]) -> str:
    """Return a flag's whole name. Like argparse, vLLM takes any start of one that fits no other."""
    is_known = flag.name in own_flags or _look_up(flag, _WITHOUT_EFFECT) or _look_up(flag, _REFUSED)
    if is_known or flag.name in _NEVER_SHORT or not flag.name.startswith("--"):
        return flag.name
    names = {*own_flags, *_NEVER_SHORT, *_VARIABLES, *_OTHER_NAMES.values()}
    for patterns in (*_WITHOUT_EFFECT.values(), *_REFUSED.values()):
        names |= {f"--{pattern.partition('=')[0]}" for pattern in patterns.split()}
    fitting = [name for name in names if name.startswith(flag.name)]
    return fitting[0] if len(fitting) == 1 and "*" not in fitting[0] else flag.name


def _read_yaml(path: str) -> Iterator[_Flag]:
    """Yield the flags that one of vLLM's config files stands for."""
    import yaml  # not needed for --help

    from mlxserve.checkpoint.files import read_text

    try:
        settings = yaml.safe_load(read_text(Path(path)))
    except yaml.YAMLError:  # its message would quote the line, which may hold a key
        settings = None
    if not isinstance(settings, dict):
        raise UserError(f"{path} is not a YAML file of settings. Write lines such as `port: 8000`.")
    for key, value in settings.items():
        name = f"--{str(key).replace('_', '-')}"
        name = _OTHER_NAMES.get(name, name)
        if isinstance(value, bool):
            if value or name == "--enable-prefix-caching":
                yield _Flag(name if value else f"--no-{name[2:]}")
        elif isinstance(value, list):
            yield from (_Flag(name, attached=str(each)) for each in value)
        elif value is not None:
            yield _Flag(name, attached=json.dumps(value) if isinstance(value, dict) else str(value))


class _Rewriter:
    """Turns the flags of one command line into ours."""

    def __init__(self, models: list[str], flags: list[_Flag], own_flags: set[str]) -> None:
        self._models, self._flags, self._own_flags = models, flags, own_flags
        self._names = {flag.name for flag in flags}
        self._objects: dict[str, dict[str, Any]] = {}
        self.notices: list[str] = []
        self.variables: dict[str, str] = {}

    def words(self) -> list[str]:
        words = [word for flag in self._flags for word in self._rewrite(flag)]
        if speculation := self._objects.pop("--speculative-config", None):
            words += self._speculation(speculation)
        if self._objects.pop("--generation-config", None):
            given = self._objects.get("--override-generation-config", {})
            self._objects["--override-generation-config"] = _NEUTRAL_SAMPLING | given
        return [*words, *(f"{name}={json.dumps(value)}" for name, value in self._objects.items())]

    def _rewrite(self, flag: _Flag) -> list[str]:
        name = flag.name
        if name == "--speculative-config" or (name in _OBJECTS and len(flag.values) == 1):
            self._merge(name, flag.as_object())
        elif name in ("--rope-scaling", "--rope-theta"):
            keys = (name[2:].replace("-", "_"), *flag.keys)
            self._merge("--hf-overrides", _Flag(name, keys, flag.value()).as_object())
        elif name == "--speculative-model":
            self._merge("--speculative-config", {"model": flag.value()})
        elif name == "--structured-outputs-config" and (parser := flag.as_object().get("reasoning_parser")):
            self.notices.append(f"Of {name}, only reasoning_parser applies.")
            return [f"--reasoning-parser={parser}"]
        elif name == "--generation-config" and flag.values == ["vllm"]:
            self._objects[name] = _NEUTRAL_SAMPLING
        elif name in _VARIABLES:
            self.variables |= {_VARIABLES[name]: flag.value()} if flag.values else {}
        elif name == "--kv-cache-dtype" and flag.values[:1] and flag.values[0].startswith("fp8"):
            self.notices.append(f"{name} {flag.values[0]:.20} is taken as int8, which also has 8 bits.")
            return [f"{name}=int8", *flag.values[1:]]
        elif name == "--kv-cache-dtype" and flag.values in (["bfloat16"], ["float16"]):
            self._leave_out(flag, "the cache has the type of --dtype")
        elif name == "--swap-space" and "--no-enable-prefix-caching" in self._names:
            self._leave_out(flag, "it sizes the prefix cache on disk, which is off")
        elif name == "--enable-expert-parallel" and self._has_one_rank:
            self._leave_out(flag, "one copy of the model holds all the experts")
        elif name == "--tokenizer" and any(m == flag.value() or "gguf" in m.lower() for m in self._models):
            self._leave_out(flag, "the tokenizer comes from the model's own files")
        elif name in self._own_flags and not flag.keys:
            return flag.words()
        elif reason := _look_up(flag, _WITHOUT_EFFECT):
            self._leave_out(flag, reason)
        elif name.startswith("--no-") and not flag.keys and flag.attached is None and self._is_off(name):
            self._leave_out(flag, _STAYS_ON.get(name, "that is off by default"))
        elif remedy := _look_up(flag, _REFUSED):
            raise UserError(f"vLLM's {name} is not supported here. {remedy}")
        else:
            return [".".join([name, *flag.keys])] if flag.keys else flag.words()  # for the usual error
        return []

    @property
    def _has_one_rank(self) -> bool:
        """Whether the ranks are one. Without a size on the line, a file or a variable may still give one."""
        if sizes := [
            each.values[:1] for each in self._flags if each.name in ("-tp", "--tensor-parallel-size")
        ]:
            return sizes[-1] == ["1"]
        elsewhere = ("MLXSERVE_TENSOR_PARALLEL_SIZE", "MLXSERVE_HOSTFILE")
        return not self._names & {"--hostfile", "--config"} and not any(map(os.environ.get, elsewhere))

    def _is_off(self, name: str) -> bool:
        """Return whether this --no-X turns off what is not turned on here, or what cannot be turned off."""
        switch = _Flag(name.replace("no-", "", 1))
        if switch.name in self._names:
            return False
        return name in (*_STAYS_ON, "--no-enable-expert-parallel") or bool(_look_up(switch, _REFUSED))

    def _leave_out(self, flag: _Flag, reason: str) -> None:
        if flag.following and not self._models and "--config" not in self._names:
            raise UserError(
                f"The word after {flag.name} could be its value or a MODEL. Put the MODELs first."
            )
        self.notices.append(f"{flag.name} changes nothing: {reason}.")

    def _merge(self, name: str, values: Mapping[str, Any]) -> None:
        def merged(earlier: Any, later: Any) -> Any:
            if not isinstance(earlier, dict) or not isinstance(later, dict):
                return later
            return earlier | {key: merged(earlier.get(key), value) for key, value in later.items()}

        self._objects[name] = merged(self._objects.get(name, {}), values)

    def _speculation(self, config: Mapping[str, Any]) -> list[str]:
        method = config.get("method") or ("draft_model" if config.get("model") else "ngram")
        if method == "draft_model" and not _NOT_A_DRAFT_MODEL.search(str(config.get("model") or "ngram")):
            self.notices.append(
                "--speculative-config is taken as --draft-model, and the server sizes the drafts."
            )
            return [f"--draft-model={config['model']}"]
        self.notices.append(
            "--speculative-config changes nothing: drafts come from n-grams, the model's MTP head or a "
            "--draft-model, wherever that is quicker."
        )
        return []


def _look_up(flag: _Flag, table: Mapping[str, str]) -> str | None:
    name = flag.name.removeprefix("--").removeprefix("no-")
    spellings = (name, *(f"{name}={value}" for value in flag.values[:1]))
    for text, patterns in table.items():
        for pattern in patterns.split():
            if pattern in spellings or fnmatchcase(name, pattern):
                return text
    return None
