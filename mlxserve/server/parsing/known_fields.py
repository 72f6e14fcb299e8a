"""Lists the request fields of other servers and APIs, and says what becomes of each here.

They are those of OpenAI, Anthropic, vLLM, llama.cpp, Ollama, LM Studio and mlx-lm. A field that a route's own
class declares is obeyed there. Any other is looked up here, so that one which would change the reply is never
dropped in silence. A dotted name is a field inside an object.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Synonym:
    """Another name for one of our fields."""

    name: str
    convert: Callable[[Any], Any] = lambda value: value
    """Gives our value, or None if this one asks for nothing. Raises ValueError for one that we lack."""
    supersedes: bool = False
    """It wins over our field. Otherwise the two must agree."""
    name_for_level: str | None = None
    """The field that is meant instead by a value such as "high"."""


@dataclass(frozen=True)
class Refused:
    """A field that would change the reply, and is a 400 on a route that lacks it."""

    neutral: tuple[object, ...] = ()
    """The values that ask for nothing, and are accepted."""
    advice: str = ""


@dataclass(frozen=True)
class Hint:
    """A field that cannot change the reply, and is passed over."""


FieldTable = Mapping[str, Synonym | Refused | Hint]


def _hints(names: str) -> dict[str, Hint]:
    return dict.fromkeys(names.split(), Hint())


def _one_of(meanings: Mapping[Any, object]) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        for given, meaning in meanings.items():
            if value == given:
                return meaning
        raise ValueError(f"Input should be {' or '.join(map(repr, meanings))}")

    return convert


def _switch(value: Any) -> Any:
    return value == "on" if value in ("on", "off") else value


def _negated(value: Any) -> Any:
    return not value if isinstance(value, bool) else value


def _ollama_limit(value: Any) -> Any:
    """Read Ollama's -2, which fills the context, as no limit."""
    return -1 if value == -2 else value


def _ollama_format(value: Any) -> Any:
    if isinstance(value, dict):
        return {"type": "json_schema", "schema": value}
    if value not in ("json", ""):
        raise ValueError('Input should be "json" or a JSON schema')
    return {"type": "json_object"} if value else None


def _anthropic_format(value: Any) -> Any:
    """Make the format strict, since Anthropic promises a reply that matches the whole schema."""
    return {"strict": True} | value if isinstance(value, dict) else value


_THINKING = Synonym("enable_thinking", _switch, name_for_level="reasoning_effort")
_THINKING_TYPES = {"enabled": True, "adaptive": True, "between_tools": True, "disabled": False}

_SYNONYMS: FieldTable = {
    # Length and sampling
    "max_completion_tokens": Synonym("max_tokens", supersedes=True),
    "max_output_tokens": Synonym("max_tokens"),
    "max_new_tokens": Synonym("max_tokens"),
    "n_predict": Synonym("max_tokens"),
    "num_predict": Synonym("max_tokens", _ollama_limit),
    "n_cmpl": Synonym("n"),
    "repeat_penalty": Synonym("repetition_penalty"),
    "repetition_context_size": Synonym("repeat_last_n", lambda size: -1 if size == 0 else size),
    "stop_sequences": Synonym("stop"),
    "typ_p": Synonym("typical_p"),
    # Thinking
    "think": _THINKING,
    "thinking": _THINKING,
    "thinking.type": Synonym("enable_thinking", _one_of(_THINKING_TYPES)),
    "thinking.budget_tokens": Synonym("thinking_token_budget"),
    "thinking_budget": Synonym("thinking_token_budget"),
    "thinking_budget_tokens": Synonym("thinking_token_budget"),
    "reasoning": _THINKING,
    "reasoning.enabled": Synonym("enable_thinking"),
    "reasoning.effort": Synonym("reasoning_effort"),
    "reasoning.max_tokens": Synonym("thinking_token_budget"),
    "reasoning.exclude": Synonym("include_reasoning", _negated),
    "reasoning_budget_tokens": Synonym("thinking_token_budget"),
    "output_config.effort": Synonym("reasoning_effort"),
    # Output formats
    "format": Synonym("response_format", _ollama_format),
    "text.format": Synonym("response_format"),
    "output_config.format": Synonym("response_format", _anthropic_format),
    "output_format": Synonym("response_format", _anthropic_format),
    "json_schema": Synonym("guided_json"),
    "grammar": Synonym("guided_grammar", lambda grammar: None if grammar == "" else grammar),
}

_IN_CHAT = "It works in /v1/chat/completions."
_IN_MESSAGES = "It works in /v1/messages."
_IN_RESPONSES = "It works in /v1/responses."
_FOR_LOGPROBS = "Chats and completions take logprobs."
_FOR_REPETITION = "Against repetition there are repetition_penalty, presence_penalty and frequency_penalty."
_FOR_SAMPLERS = "Sampling is set by temperature, top_k, top_p, min_p and typical_p."
_FOR_SYSTEM = "Send the text in a message with the role system."
_FOR_TEMPLATE = "The server takes a template with --chat-template FILE."
_FOR_TOKENS = "logit_bias makes a token more or less likely."
_FOR_TOOLS = "Use tools and tool_choice."
_FOR_WINDOW = "This penalty counts the whole reply."
_LLAMA_CPP_SAMPLERS = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature"

_ON_OTHER_ROUTES: FieldTable = {
    "add_generation_prompt": Refused((True,), _IN_CHAT),
    "add_special_tokens": Refused((False,), _IN_CHAT),
    "chat_template_kwargs": Refused(({},), _IN_CHAT),
    "continue_final_message": Refused((False,), _IN_CHAT),
    "enable_thinking": Refused((), _IN_CHAT),
    "include_reasoning": Refused((True,), _IN_CHAT),
    "logprobs": Refused((False,), _IN_CHAT),
    "reasoning_effort": Refused((), _IN_CHAT),
    "thinking_token_budget": Refused((-1,), _IN_CHAT),
    "tool_choice": Refused(("none", "auto"), _IN_CHAT),
    "tools": Refused(([],), _IN_CHAT),
    "top_logprobs": Refused((0,), _IN_CHAT),
    "echo": Refused((False,), "It works in /v1/completions."),
    "suffix": Refused(("",), "It works in /v1/completions."),
    "instructions": Refused(("",), _FOR_SYSTEM),
    "previous_response_id": Refused((), _IN_RESPONSES),
    "reasoning.context": Refused(("auto", "all_turns"), _IN_RESPONSES),
    "context_management": Refused(([], {}), _IN_MESSAGES),
    "system": Refused(("", []), _FOR_SYSTEM),
    "thinking.display": Refused(("summarized",), _IN_MESSAGES),
}

_LACKING: FieldTable = {
    # OpenAI
    "audio": Refused(),
    "background": Refused((False,)),
    "best_of": Refused((1,), "n gives several choices."),
    "conversation": Refused((), "previous_response_id continues a response."),
    "function_call": Refused(("none", "auto"), _FOR_TOOLS),
    "functions": Refused(([],), _FOR_TOOLS),
    "modalities": Refused((["text"],)),
    "moderation": Refused(),
    "reasoning.experimental": Refused(({},)),
    "reasoning.mode": Refused(("standard",)),
    "web_search_options": Refused((), "Offer a search tool that your client runs."),
    # Anthropic
    "compaction": Refused(),
    "container": Refused(),
    "mcp_servers": Refused(([],), "Connect to MCP servers from the client."),
    "output_config.task_budget": Refused(),
    "resumption": Refused(({"type": "disabled"},)),
    "server_timeout_minutes": Refused(),
    "thread": Refused(),
    # vLLM
    "allowed_token_ids": Refused((), _FOR_TOKENS),
    "bad_words": Refused(([],), _FOR_TOKENS),
    "chat_template": Refused((), _FOR_TEMPLATE),
    "documents": Refused(([],), "Put their text in a message."),
    "ec_transfer_params": Refused(({},)),
    "enable_response_messages": Refused((False,)),
    "guided_whitespace_pattern": Refused(),
    "kv_transfer_params": Refused(({},)),
    "length_penalty": Refused((1,)),
    "logits_processors": Refused(([],)),
    "logprob_token_ids": Refused((), _FOR_LOGPROBS),
    "mm_processor_kwargs": Refused(({},)),
    "previous_input_messages": Refused(([],), "Send the conversation as input."),
    "prompt_embeds": Refused(),
    "prompt_logprobs": Refused((), "A completion scores its prompt with echo and logprobs."),
    "repetition_detection": Refused(({},), _FOR_REPETITION),
    "return_prompt_text": Refused((False,), "/tokenize gives a prompt's tokens."),
    "return_token_ids": Refused((False,), "/tokenize gives the ids of a text."),
    "return_tokens_as_token_ids": Refused((False,)),
    "spaces_between_special_tokens": Refused((False,)),
    "structural_tag": Refused(),
    "truncate_prompt_tokens": Refused((), "Shorten the prompt in the client."),
    "use_beam_search": Refused((False,)),
    "vllm_xargs": Refused(({},)),
    "watermarking": Refused((False,)),
    # llama.cpp
    "adaptive_target": Refused((-1,), _FOR_SAMPLERS),
    "dry_multiplier": Refused((0,), _FOR_REPETITION),
    "dynatemp_range": Refused((0,), _FOR_SAMPLERS),
    "generation_prompt": Refused(("",), "continue_final_message continues an assistant's message."),
    "grammar_lazy": Refused((False,), "A grammar here holds from the start of the answer."),
    "lora": Refused(([],)),
    "min_keep": Refused((0, 1), _FOR_SAMPLERS),
    "mirostat": Refused((0,), _FOR_SAMPLERS),
    "n_indent": Refused((0,)),
    "n_probs": Refused((0,), _FOR_LOGPROBS),
    "parse_tool_calls": Refused((True,)),
    "post_sampling_probs": Refused((False,), "Logprobs here are the model's own."),
    "preserved_tokens": Refused(([],), "skip_special_tokens keeps special tokens when it is false."),
    "reasoning_budget_message": Refused(("",)),
    "reasoning_format": Refused(("auto", "deepseek"), "Thinking always comes apart from the answer."),
    "response_fields": Refused(([],)),
    "return_tokens": Refused((False,), "/tokenize gives the ids of a text."),
    "samplers": Refused((_LLAMA_CPP_SAMPLERS.split(),), "The order of samplers is fixed."),
    "t_max_predict_ms": Refused((0, -1), "max_tokens limits a reply."),
    "tfs_z": Refused((1,), _FOR_SAMPLERS),
    "top_n_sigma": Refused((-1, 0), _FOR_SAMPLERS),
    "xtc_probability": Refused((0,), _FOR_SAMPLERS),
    # Ollama
    "_debug_render_only": Refused((False,), "/tokenize gives a prompt's tokens."),
    "context": Refused(([],), "Send the whole conversation."),
    "images": Refused(([],)),
    "raw": Refused((False,), "/v1/completions always reads its prompt as it is."),
    "template": Refused(("",), _FOR_TEMPLATE),
    # LM Studio
    "integrations": Refused(([],), "Connect to MCP servers from the client."),
    "preset": Refused(("",), "Send its settings as fields."),
    "system_prompt": Refused(("",), _FOR_SYSTEM),
    # mlx-lm
    "adapters": Refused(),
    "frequency_context_size": Refused((20,), _FOR_WINDOW),
    "presence_context_size": Refused((20,), _FOR_WINDOW),
    "role_mapping": Refused((), _FOR_TEMPLATE),
}

# Labels, and how long a model stays loaded. `model` has been read already, to route the request.
_LABELS = _hints("keep_alive metadata model request_id session_id ttl user")
# How Ollama loads a model. Its context size only decides where it cuts a prompt, which is a 400 here.
_OLLAMA_LOADING = "draft_num_predict main_gpu num_batch num_ctx num_gpu num_thread use_mlock use_mmap"

_HINTS: FieldTable = {
    **_LABELS,
    # A hosted service's billing, storage, routing and speed
    **_hints("access_programs billing_policy diagnostics fallback_credit_token fallbacks inference_geo"),
    **_hints("client_metadata safety_identifier service_tier speed storage_routing store"),
    **_hints("user_profile_id workspace_id"),
    # Caches and speculation
    **_hints("backend_sampling cache_control cache_prompt draft_model id_slot n_cache_reuse prediction"),
    **_hints("prompt_cache_key prompt_cache_options prompt_cache_retention speculative.n_max"),
    **_hints("guided_decoding_backend speculative.n_min speculative.p_min"),
    # The pace of a stream, statistics, and hints that do not change the reply
    **_hints("include return_progress sse_ping_interval stream_interval stream_options"),
    **_hints("timings_per_token verbose"),
    **_hints("reasoning.generate_summary reasoning.summary text.verbosity verbosity"),
    # How to cut a prompt that overflows the context, which is a 400 here
    **_hints("context_length n_discard n_keep num_keep shift truncate truncation truncation_side"),
    **_hints(_OLLAMA_LOADING),
    # The settings of features that are off, or whose switch is refused above
    **_hints("adaptive_decay background_options dry_allowed_length dry_base dry_penalty_last_n"),
    **_hints("dry_sequence_breakers dynatemp_exponent grammar_triggers image max_tool_calls media_io_kwargs"),
    **_hints("mirostat_eta mirostat_tau parallel_tool_calls reasoning_control return_mm_kwargs"),
    **_hints("return_token_offsets routed_experts_prompt_start xtc_threshold"),
    # llama.cpp's own notes on a template, which is read here too
    **_hints("chat_format chat_parser reasoning_budget_end_tag reasoning_budget_end_tags"),
    **_hints("reasoning_budget_start_tag"),
}

_TOP_LEVEL = {**_SYNONYMS, **_ON_OTHER_ROUTES, **_LACKING, **_HINTS}
_OLLAMA_OPTIONS = (
    f"{_OLLAMA_LOADING} frequency_penalty min_p mirostat mirostat_eta mirostat_tau num_keep num_predict "
    "presence_penalty repeat_last_n repeat_penalty seed stop temperature tfs_z top_k top_p typical_p"
)

GENERATION_FIELDS: FieldTable = _TOP_LEVEL | {
    f"options.{name}": _TOP_LEVEL.get(name, Synonym(name)) for name in _OLLAMA_OPTIONS.split()
}

_FOR_INSTRUCTION = "Put any instruction that the model wants into the text."

EMBEDDING_FIELDS: FieldTable = {
    "content": Synonym("input"),
    "prompt": Synonym("input"),
    "embd_normalize": Synonym("normalize", _one_of({2: True, -1: False})),
    "use_activation": Synonym("normalize"),
    "output_dimension": Synonym("dimensions"),
    "truncate": Synonym("truncate_prompt_tokens", _one_of({True: -1, False: None})),
    "embed_dtype": Refused(("float32",)),
    "endianness": Refused(("native", "little")),
    "input_type": Refused((), _FOR_INSTRUCTION),
    "instruction": Refused(("",), _FOR_INSTRUCTION),
    "lora": Refused(([],)),
    "messages": Refused((), "Send the text as input."),
    "mm_processor_kwargs": Refused(({},)),
    "prompt_name": Refused((), _FOR_INSTRUCTION),
    **_LABELS,
    **_hints(" ".join(f"options.{name}" for name in _OLLAMA_OPTIONS.split())),
}

RERANK_FIELDS: FieldTable = {
    "texts": Synonym("documents"),
    "top_k": Synonym("top_n"),
    "return_text": Synonym("return_documents"),
    "instruction": Refused(("",), _FOR_INSTRUCTION),
    "max_chunks_per_doc": Refused((1,), "A long document is cut. Split it in the client."),
    "rank_fields": Refused((["text"],), "Send each document as a text."),
    "raw_scores": Refused((False,)),
    "truncate_prompt_tokens": Refused((-1,), "max_tokens_per_doc cuts the documents."),
    "use_activation": Refused((True,)),
    **_LABELS,
    **dict.fromkeys(("truncate", "truncation"), Refused((True,), "A long document is always cut.")),
}

# Ollama itself has dropped these samplers, and passes over them. Its apps still send them.
OLLAMA_FIELDS: FieldTable = {
    **GENERATION_FIELDS,
    **_hints("options.mirostat options.tfs_z options.penalize_newline"),
    "options.num_predict": Synonym("max_tokens", lambda count: -1 if count in (0, -2) else count),
}

OLLAMA_EMBEDDING_FIELDS: FieldTable = {
    **EMBEDDING_FIELDS,
    "truncate": Synonym("truncate_prompt_tokens", _one_of({True: -1, False: 0})),
}

# llama.cpp's editors name its sampler for fills, which only merges tokens that begin alike.
INFILL_FIELDS: FieldTable = {**GENERATION_FIELDS, **_hints("samplers t_max_prompt_ms")}

TOKENIZE_FIELDS: FieldTable = {"add_special": Synonym("add_special_tokens"), **_LABELS}
"""For a plain text. With `messages`, the body is read as a chat's."""
