"""Declares the flags of a server, checks them, and turns them into an engine's settings.

A field's annotation holds its type, its option and its Rules. The variable, the key in a config file, the
Python keyword and the flags of `bench` and `worker` are derived from that. A field without Rules stops the
import.
"""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mlxserve.catalog.locate import find_projector
from mlxserve.core.errors import UserError
from mlxserve.core.ranks import RankSettings
from mlxserve.core.settings import (
    PAGE_SIZES,
    AttentionPath,
    DType,
    EngineSettings,
    KvCacheDType,
    MemorySettings,
    SharingSettings,
    Speculation,
    declared,
    wants_mtp,
)
from mlxserve.core.units import MIB, parse_duration, parse_size
from mlxserve.launcher.settings.flag_values import parse_count, parse_generation_config, parse_object
from mlxserve.launcher.settings.keys import checked_keys
from mlxserve.server.http.access import read_origins
from mlxserve.text.calls.names import parser_name
from mlxserve.text.prompt.variables import check_variables
from mlxserve.text.thinking_tags import parser_tags

CHILD_FLAG = "--end-with-input"
"""Stands before the command when another program runs us as its child. See launcher/child.py."""
_ROOT_PATH = re.compile(r"(/[\w~-][\w.~-]*)*/?", re.A)
_ROUTE_PREFIXES = (
    *("v1", "v2", "health", "status", "metrics", "version", "tokenize", "detokenize", "dashboard"),
    *("rerank", "infill", "models"),
)
_DEFAULT_IDLE_SECONDS = 900
_LONGEST_SHUTDOWN_SECONDS = 86400
_DTypeName = Literal["auto", "bfloat16", "float16", "float32", "bf16", "half", "float"]
_DTYPES: dict[_DTypeName, DType] = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}


class Scope(Enum):
    """Says what a flag applies to, and so where it may be set."""

    MODEL = auto()
    """Each model may have its own value, in its table of a config file."""
    SERVER = auto()
    """It has one value for all models."""
    LISTENER = auto()
    """It has one value, and says how clients reach the server. `bench` chooses these for its own server."""
    COMMAND_LINE = auto()
    """It belongs to the MODELs of one `serve` line, so it has no variable and no key in a config file."""


@dataclass(frozen=True)
class Rules:
    """Says how commands, variables and config files treat a flag."""

    scope: Scope
    on_worker: bool = False
    """Whether `mlxserve worker` takes it too, for its own machine."""
    sets: str | None = None
    """Flags with the same word here set one thing, so each overrides the others from a lower layer."""
    fits_one_model: bool = False
    """Whether a value is made for one model, so that those of the library do without it."""
    takes_number: bool = False
    """Whether a file may give a number, though the flag holds text."""
    already_so: str | None = None
    """For a flag of vLLM's that asks for what we always do: the reason. It cannot be set to false."""
    no_effect: str | None = None
    """For a flag of vLLM's that is off by default there and changes nothing here: the reason."""


_MODEL = Rules(Scope.MODEL)
_ONE_MODEL = Rules(Scope.MODEL, fits_one_model=True)


def _option(text: str, *names: str, **options: Any) -> object:
    return typer.Option(*names, help=text, **options)


def _hidden(name: str) -> object:
    return typer.Option(name, hidden=True)


def _count_option(text: str, lowest: int, metavar: str = "N", takes_auto: bool = False) -> object:
    """Declare an option that takes vLLM's counts, such as 32k."""

    def parse(given: str) -> int | None:
        if takes_auto and given in ("auto", "-1"):
            return None
        try:
            count = parse_count(given)
        except UserError as error:
            raise typer.BadParameter(str(error)) from None
        if count < lowest:
            raise typer.BadParameter(f"{given} is too small. Give at least {lowest}.")
        return count

    return _option(text, parser=parse, min=lowest, metavar=metavar)


def _duration_option(text: str) -> object:
    """Declare an option that takes seconds, or a duration such as 10m."""

    def parse(given: object) -> float:
        try:
            return parse_duration(str(given))
        except UserError as error:
            raise typer.BadParameter(str(error)) from None

    return _option(text, parser=parse, metavar="TIME")


@dataclass(frozen=True)
class ServerFlags:
    """The values of the flags that `run`, `serve`, `plan` and `service install` share."""

    host: Annotated[str, _option("Address to listen on."), Rules(Scope.LISTENER)] = "127.0.0.1"
    port: Annotated[
        int, _option("Port to listen on; 0 takes a free one.", min=0, max=65535), Rules(Scope.LISTENER)
    ] = 8000
    api_key: Annotated[
        list[str] | None,
        _option("The keys that let a client in. Default: $MLXSERVE_API_KEY.", metavar="KEY..."),
        Rules(Scope.LISTENER),
    ] = field(default=None, repr=False)
    allowed_origins: Annotated[
        list[str] | None,
        _option("Web pages that may call it, such as 'http://localhost:*'.", metavar="URL"),
        Rules(Scope.LISTENER),
    ] = None
    root_path: Annotated[
        str | None,
        _option("The path under which a proxy offers the server, such as /llm.", metavar="PATH"),
        Rules(Scope.LISTENER),
    ] = None
    library: Annotated[
        bool,
        _option("Also offer every model of `list`, on demand. A bare `serve` does.", "--library"),
        Rules(Scope.LISTENER),
    ] = False
    allow_pull: Annotated[
        bool, _option("Let clients download models into the library.", "--allow-pull"), Rules(Scope.LISTENER)
    ] = False
    served_model_name: Annotated[
        list[str] | None,
        _option("Each MODEL's name in the API. Default: MODEL as typed.", metavar="NAME"),
        Rules(Scope.COMMAND_LINE),
    ] = None

    log_file: Annotated[
        Path | None, _option("Log to this file, keeping at most 16 MiB.", metavar="FILE"), Rules(Scope.SERVER)
    ] = None

    revision: Annotated[
        str | None, _option("A branch, tag or commit of MODEL on Hugging Face.", metavar="REV"), _ONE_MODEL
    ] = None
    hf_overrides: Annotated[
        str | None,
        _option("""Changes to the model's config, such as '{"rope_theta": 1e6}'.""", metavar="JSON"),
        _ONE_MODEL,
    ] = None
    adapter_path: Annotated[
        Path | None, _option("A LoRA adapter, as mlx-lm or PEFT saves it.", metavar="FOLDER"), _ONE_MODEL
    ] = None
    mmproj: Annotated[
        Path | None,
        _option("A GGUF model's vision file. Default: the one beside it.", metavar="FILE"),
        _ONE_MODEL,
    ] = None
    language_model_only: Annotated[
        bool, _option("Do not load the vision tower.", "--language-model-only"), _MODEL
    ] = False
    image_max_tokens: Annotated[
        int | None, _count_option("Shrink larger images. Default: the model's limit, up to 4k.", 1), _MODEL
    ] = None
    dtype: Annotated[_DTypeName, _option("Type of activations and KV."), _MODEL] = "auto"
    kv_cache_dtype: Annotated[
        KvCacheDType, _option("int8 fits nearly twice the tokens in the pool."), _MODEL
    ] = "auto"
    quantize: Annotated[
        Literal["4", "6", "8"] | None,
        _option("Quantise to so many bits while loading.", "--quantize", "--isq"),
        Rules(Scope.MODEL, takes_number=True),
    ] = None
    max_model_len: Annotated[
        int | None,
        _count_option(
            "Longest prompt plus answer, such as 32k. Default: the model's, if it fits.", 2, takes_auto=True
        ),
        _MODEL,
    ] = None
    chat_template: Annotated[
        Path | None,
        _option("A Jinja file to use in place of the model's template.", metavar="FILE"),
        _ONE_MODEL,
    ] = None
    reasoning_parser: Annotated[
        str | None,
        _option("Such as qwen3, gemma4 or mistral. Default: detected from the template.", metavar="NAME"),
        _ONE_MODEL,
    ] = None
    tool_call_parser: Annotated[
        str | None,
        _option("Such as hermes or qwen3_coder. Default: detected from the template.", metavar="NAME"),
        _ONE_MODEL,
    ] = None
    override_generation_config: Annotated[
        str | None,
        _option("""Sampling for requests that give none, such as '{"temperature": 0.7}'.""", metavar="JSON"),
        _MODEL,
    ] = None
    default_chat_template_kwargs: Annotated[
        str | None,
        _option("""Variables for the template, such as '{"enable_thinking": false}'.""", metavar="JSON"),
        _MODEL,
    ] = None
    system_prompt: Annotated[
        str | None, _option("The system prompt of conversations that bring none.", metavar="TEXT"), _MODEL
    ] = None
    seed: Annotated[
        int | None,
        _option("Draw the seeds of requests that bring none from this one.", min=0, metavar="N"),
        _MODEL,
    ] = None

    memory_limit: Annotated[
        str | None,
        _option("The most that all mlxserve processes take together, such as 24GiB.", metavar="SIZE"),
        Rules(Scope.SERVER, on_worker=True),
    ] = None
    gpu_memory_utilization: Annotated[
        float | None,
        _option("The share of the device's memory that this server may take.", metavar="F"),
        Rules(Scope.SERVER, on_worker=True),
    ] = None
    kv_cache_memory: Annotated[
        str | None,
        _option("The most that the KV pool may grow to.", metavar="SIZE"),
        Rules(Scope.MODEL, sets="kv_limit"),
    ] = None
    kv_cache_memory_bytes: Annotated[
        int | None, _count_option("The same, in bytes.", 1024, "BYTES"), Rules(Scope.MODEL, sets="kv_limit")
    ] = None
    pa_gpu_mem: Annotated[
        int | None, _option("The same, in MiB.", min=1, metavar="MB"), Rules(Scope.MODEL, sets="kv_limit")
    ] = None
    no_wire: Annotated[bool, _option("Do not wire GPU memory.", "--no-wire"), _MODEL] = False
    queue_timeout: Annotated[
        float, _duration_option("How long a request or a load may wait for its turn."), _MODEL
    ] = SharingSettings.queue_seconds
    shutdown_timeout: Annotated[
        float,
        _duration_option("How long open requests may go on after SIGTERM."),
        Rules(Scope.SERVER),
    ] = 10
    idle_timeout: Annotated[
        float | None,
        _duration_option("How long an on-demand model stays without a request. Default: 15m."),
        _MODEL,
    ] = None
    kv_idle_timeout: Annotated[
        float, _duration_option("How long an idle model keeps its prefix cache."), _MODEL
    ] = SharingSettings.kv_idle_seconds

    max_num_seqs: Annotated[
        int, _option("Sequences in a batch.", "--max-num-seqs", "--max-seqs", min=1), _MODEL
    ] = EngineSettings.max_num_seqs
    max_num_batched_tokens: Annotated[
        int | None, _count_option("Tokens in a step. Default: by back end.", 1), _MODEL
    ] = None
    block_size: Annotated[int, _option("Tokens in a KV page."), _MODEL] = EngineSettings.page_tokens
    no_enable_prefix_caching: Annotated[
        bool,
        _option("Turn the prefix cache off.", "--no-enable-prefix-caching"),
        Rules(Scope.MODEL, sets="prefix_caching"),
    ] = False
    swap_space: Annotated[
        str | None,
        _option("The most that the disk cache may take. A bare number is GiB; 0 is off.", metavar="SIZE"),
        Rules(Scope.MODEL, takes_number=True),
    ] = None
    attention: Annotated[
        AttentionPath, _option("Insist on our kernels, or on plain MLX ops (gather)."), _MODEL
    ] = "auto"
    threads: Annotated[
        int | None,
        _option("Threads of the CPU kernels. Default: one a core.", min=1, max=256),
        Rules(Scope.MODEL, on_worker=True),
    ] = None

    speculative: Annotated[
        Speculation, _option("Where drafts come from. auto takes n-grams and any MTP head."), _MODEL
    ] = EngineSettings.speculative
    draft_model: Annotated[
        str | None,
        _option("A small model with the same tokenizer, or an MTP head.", metavar="MODEL"),
        _ONE_MODEL,
    ] = None

    tensor_parallel_size: Annotated[
        int | None,
        _option(
            "Ranks to split the model over. Default: 1, or the hostfile's.",
            "--tensor-parallel-size",
            "-tp",
            min=1,
            max=256,
            metavar="N",
        ),
        _MODEL,
    ] = None
    enable_expert_parallel: Annotated[
        bool, _option("Give each rank whole experts.", "--enable-expert-parallel"), _MODEL
    ] = False
    hostfile: Annotated[
        Path | None, _option("MLX's hostfile, with a host for each rank.", metavar="FILE"), _MODEL
    ] = None
    wait_for_workers: Annotated[
        bool, _option("Start no ranks: `mlxserve worker` brings them.", "--wait-for-workers"), _MODEL
    ] = False
    rank_address: Annotated[
        str | None,
        _option(
            "Where the ranks join. Default: an address of the first host that each can reach.",
            metavar="HOST[:PORT]",
        ),
        _MODEL,
    ] = None

    enable_prefix_caching: Annotated[
        bool,
        _hidden("--enable-prefix-caching"),
        Rules(Scope.MODEL, sets="prefix_caching", already_so="the prefix cache is on by default"),
    ] = False
    enable_auto_tool_choice: Annotated[
        bool,
        _hidden("--enable-auto-tool-choice"),
        Rules(Scope.MODEL, already_so="tool calls are read by default"),
    ] = False
    enable_reasoning: Annotated[
        bool,
        _hidden("--enable-reasoning"),
        Rules(Scope.MODEL, already_so="reasoning is split from the answer by default"),
    ] = False
    enforce_eager: Annotated[
        bool, _hidden("--enforce-eager"), Rules(Scope.MODEL, already_so="no graphs are captured")
    ] = False
    disable_log_requests: Annotated[
        bool,
        _hidden("--disable-log-requests"),
        Rules(Scope.MODEL, already_so="a request's text is never logged"),
    ] = False
    paged_attn: Annotated[
        bool, _hidden("--paged-attn"), Rules(Scope.MODEL, already_so="attention is always paged")
    ] = False
    enable_chunked_prefill: Annotated[
        bool,
        _hidden("--enable-chunked-prefill"),
        Rules(Scope.MODEL, already_so="prompts are always prefilled in chunks"),
    ] = False
    trust_remote_code: Annotated[
        bool,
        _hidden("--trust-remote-code"),
        Rules(
            Scope.MODEL,
            no_effect="a repository's code is never run, and its model runs on ours or on mlx-lm's",
        ),
    ] = False

    def check(self) -> None:
        """Raise UserError for all that can be refused before a download starts."""
        if self.api_key is not None:
            checked_keys(self.api_key)
        read_origins(self.allowed_origins or ())
        if self.block_size not in PAGE_SIZES:
            raise UserError(f"--block-size must be one of {', '.join(map(str, PAGE_SIZES))}.")
        if self.gpu_memory_utilization is not None and not 0 < self.gpu_memory_utilization <= 1:
            raise UserError("--gpu-memory-utilization must be above 0 and at most 1, such as 0.8.")
        kv_limits = [name for name in flags_setting("kv_limit") if getattr(self, name) is not None]
        if len(kv_limits) > 1:
            raise UserError(f"{' and '.join(map(flag_name, kv_limits))} set the same thing. Give only one.")
        if self.enable_prefix_caching and self.no_enable_prefix_caching:
            raise UserError("--enable-prefix-caching contradicts --no-enable-prefix-caching. Give only one.")
        if not 0 < self.queue_timeout < math.inf:
            raise UserError("--queue-timeout must be a number of seconds above 0, such as 300.")
        if not self.kv_idle_timeout >= 0:
            raise UserError("--kv-idle-timeout must be a number of seconds, such as 300.")
        if not 0 <= self.shutdown_timeout <= _LONGEST_SHUTDOWN_SECONDS:
            raise UserError("--shutdown-timeout must be from 0 to a day, such as 10 or 2m.")
        if self.idle_timeout is not None and not self.idle_timeout > 0:
            raise UserError("--idle-timeout must be greater than 0, such as 10m, or inf.")
        has_ranks = (self.tensor_parallel_size or 1) > 1 or self.hostfile
        if self.adapter_path and has_ranks:
            raise UserError(
                "--adapter-path is not possible on several ranks. Merge the adapter into the model."
            )
        if self.mmproj and (self.language_model_only or has_ranks):
            raise UserError(
                "--mmproj is not possible with --language-model-only, or on several ranks. Leave one out."
            )
        if self.reasoning_parser is not None:
            parser_tags(self.reasoning_parser)
        if self.tool_call_parser is not None:
            parser_name(self.tool_call_parser)
        if self._swap_bytes() and self.no_enable_prefix_caching:
            raise UserError("--swap-space sizes the prefix cache that --no-enable-prefix-caching turns off.")
        if self.root_path and not _ROOT_PATH.fullmatch(self.root_path):
            raise UserError(f"--root-path is {self.root_path!r}. Write a URL's path, such as /llm.")
        if (self.root_path or "").strip("/").partition("/")[0] in _ROUTE_PREFIXES:
            raise UserError(
                f"--root-path {self.root_path} would hide the server's own routes. Choose another."
            )
        if "architectures" in parse_object("--hf-overrides", self.hf_overrides):
            raise UserError(
                "--hf-overrides cannot set architectures: model_type chooses a model's code. Leave it out."
            )
        self.memory()
        self.generation_overrides()
        self.template_variables()

    def notices(self) -> list[str]:
        """Return a line for the log about each flag that is taken only so that vLLM's command lines work."""
        return [
            f"{flag_name(name)} {'is already so' if rules.already_so else 'changes nothing'}: {reason}."
            for name, rules in RULES.items()
            if (reason := rules.already_so or rules.no_effect) and getattr(self, name)
        ]

    def warnings(self) -> list[str]:
        """Return a line for the log about each flag that is obeyed, though it will not help here."""
        if (ranks := self.ranks()) is None or (sharing := len(ranks.beside(0))) == 1:
            return []
        return [
            f"{sharing} ranks share this machine, which has only one GPU. They take turns on it and wait for "
            "each other twice in every layer, which can make replies many times slower. "
            "--tensor-parallel-size 1 is faster: ranks pay only across several Macs."
        ]

    def generation_overrides(self) -> dict[str, Any]:
        return parse_generation_config("--override-generation-config", self.override_generation_config)

    def template_variables(self) -> dict[str, Any]:
        flag = "--default-chat-template-kwargs"
        variables = parse_object(flag, self.default_chat_template_kwargs)
        check_variables(variables, flag)
        return variables

    def memory(self) -> MemorySettings:
        kv_bytes = (
            self.pa_gpu_mem * MIB if self.pa_gpu_mem else _size("--kv-cache-memory", self.kv_cache_memory)
        )
        return MemorySettings(
            _size("--memory-limit", self.memory_limit),
            self.gpu_memory_utilization,
            kv_bytes or self.kv_cache_memory_bytes,
        )

    def ranks(self) -> RankSettings | None:
        from mlxserve.launcher.settings.hostfile import rank_settings  # not needed for --help

        return rank_settings(
            self.tensor_parallel_size,
            self.hostfile,
            self.enable_expert_parallel,
            self.wait_for_workers,
            self.rank_address,
        )

    def _swap_bytes(self) -> int | None:
        if self.swap_space is None:
            return None
        is_bare = self.swap_space.strip().replace(".", "", 1).isdigit()
        try:
            return parse_size(self.swap_space + "g" * is_bare)
        except UserError:
            raise UserError(
                f"--swap-space: {self.swap_space!r} is not a size. Write 16, 512MiB or 0."
            ) from None

    @property
    def idle_seconds(self) -> float:
        return self.idle_timeout or _DEFAULT_IDLE_SECONDS

    def of_a_model(self) -> dict[str, Any]:
        """Return the values that shape how a model is served, without those of the server around it."""
        return {name: getattr(self, name) for name in flags_in(Scope.MODEL)}

    def for_library(self) -> "ServerFlags":
        unset: dict[str, Any] = dict.fromkeys(name for name, rules in RULES.items() if rules.fits_one_model)
        return replace(self, **unset)

    @property
    def wants_mtp(self) -> bool:
        return wants_mtp(self.speculative, has_draft_model=bool(self.draft_model))

    def engine_settings(self, model_path: Path, draft_model_path: Path | None = None) -> EngineSettings:
        step_tokens = self.max_num_batched_tokens
        return EngineSettings(
            model_path=model_path,
            memory=self.memory(),
            sharing=SharingSettings(queue_seconds=self.queue_timeout, kv_idle_seconds=self.kv_idle_timeout),
            hf_overrides=self.hf_overrides,
            max_model_len=self.max_model_len,
            # Every running sequence takes at least one token of a step.
            max_num_seqs=min(self.max_num_seqs, step_tokens or self.max_num_seqs),
            max_step_tokens=step_tokens,
            page_tokens=self.block_size,
            dtype=_DTYPES[self.dtype],
            kv_cache_dtype=self.kv_cache_dtype,
            quantize_bits=int(self.quantize) if self.quantize else None,
            prefix_caching=not self.no_enable_prefix_caching,
            swap_bytes=self._swap_bytes(),
            attention=self.attention,
            wire=not self.no_wire,
            threads=self.threads,
            speculative=self.speculative,
            draft_model_path=draft_model_path,
            adapter_path=self.adapter_path and self.adapter_path.absolute(),
            tower="off" if self.language_model_only else "required" if self.mmproj else "auto",
            mmproj_path=self.mmproj.absolute()
            if self.mmproj
            else None
            if self.language_model_only
            else find_projector(model_path),
            image_max_tokens=self.image_max_tokens,
            ranks=self.ranks(),
        )


RULES = declared(ServerFlags, Rules)


def flags_in(*scopes: Scope) -> set[str]:
    return {name for name, rules in RULES.items() if rules.scope in scopes}


def flags_setting(thing: str) -> list[str]:
    """Return the flags whose Rules say that they set this thing."""
    return [name for name, rules in RULES.items() if rules.sets == thing]


def as_words(flags: Mapping[str, Any]) -> list[str]:
    """Return the command line that gives these values to their flags."""
    return [
        flag_name(name) + ("" if value is True else f"={value}")
        for name, given in flags.items()
        for value in (given if isinstance(given, list | tuple) else [given])
        if value is not False and value is not None
    ]


def repeat_name_flag(words: list[str]) -> list[str]:
    """Rewrites vLLM's `serve A B --served-model-name a b` with a flag for each name.

    Only where the MODELs come first: otherwise the words after the first name are the MODELs.
    """
    flag = "--served-model-name"
    arguments = words[2:] if words[:1] == ["service"] else words[1:]
    if arguments.count(flag) != 1 or arguments[0].startswith("-"):
        return words
    start = words.index(flag) + 2
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), words[start:]))
    return [*words[:start], *(f"{flag}={name}" for name in names), *words[start + len(names) :]]


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _size(flag: str, text: str | None) -> int | None:
    if text is None:
        return None
    try:
        size_bytes = parse_size(text)
    except UserError as error:
        raise UserError(f"{flag}: {error}") from None
    if size_bytes < 1024:
        raise UserError(f"{flag} {text} is only {size_bytes} bytes. Add a unit, as in 512MiB or 8GB.")
    return size_bytes
