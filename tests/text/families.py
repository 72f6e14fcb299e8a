"""Every call format, on its template and a small tokenizer that has its tags as special tokens."""

import functools
import json
import re

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.core.request import Output, Sampling
from mlxserve.runtime.sampling.grammar import Grammars
from mlxserve.server.openai.chat import ParsedChat
from mlxserve.text.calls.names import deepseek_tag
from mlxserve.text.codec import TextCodec
from mlxserve.text.parts import AnswerText, CallArguments, CallStart, merged
from mlxserve.text.reply import ReplyReader
from tests.support import third_party_data
from tests.text.support import ids, smollm_assets, template

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Llama 3.1's layout. Its own template may not be copied, and its repository is gated.
LLAMA = """
{%- macro turn(role, text) -%}
<|start_header_id|>{{ role }}<|end_header_id|>\n\n{{ text }}<|eot_id|>{% endmacro %}
{%- if tools %}{{ turn("system", "Environment: ipython\n" ~ tools | tojson) }}{% endif %}
{%- for m in messages %}
{%- if m.tool_calls %}
{%- if m.tool_calls | length > 1 %}{{ raise_exception("One call at a time") }}{% endif %}
{%- set call = m.tool_calls[0].function %}
{{- turn("assistant", {"name": call.name, "parameters": call.arguments} | tojson) }}
{%- else %}{{ turn("ipython" if m.role == "tool" else m.role, m.content) }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"""
# One of the syntaxes that mlx-lm reads, with special tokens inside a call.
KIMI = """
{{- tools | tojson if tools }}
{%- for m in messages %}<|{{ m.role }}|>{{ m.content }}
{%- if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls -%}
<|tool_call_begin|>functions.{{ call.function.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>
{{- call.function.arguments | tojson }}<|tool_call_end|>
{%- endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>
{%- endfor %}{{ "<|assistant|>" if add_generation_prompt }}"""
# DeepSeek V3.1's layout. Its own template lists no tools, and takes arguments only as a string.
DEEPSEEK = """
{%- for m in messages %}
{%- if m.role == "tool" %}<|tool output begin|>{{ m.content }}<|tool output end|>
{%- else %}<|{{ m.role }}|>{{ m.content }}
{%- if m.tool_calls %}<|tool calls begin|>{% for call in m.tool_calls -%}
<|tool call begin|>{{ call.function.name + "<|tool sep|>" + call.function.arguments }}<|tool call end|>
{%- endfor %}<|tool calls end|>{% endif %}<|im_end|>{% endif %}
{%- endfor %}{{ "<|assistant|>" if add_generation_prompt }}"""
SHARED_TEMPLATES = [
    "gemma4",
    "gpt-oss",
    "mistral-nemo",
    "mistral-small-3.2",
    "qwen2.5",
    "qwen3",
    "qwen3-coder",
    "qwen3-instruct-2507",
    "qwen3-thinking-2507",
    "qwen3.5-nothink",
    "qwen3.5-think",
    "qwen3.6",
]
FAMILIES = [*SHARED_TEMPLATES, "deepseek", "gemma3", "glm", "granite", "kimi", "llama", "smollm"]
ONE_OF_EACH = [
    "deepseek",
    "gemma4",
    "glm",
    "gpt-oss",
    "granite",
    "kimi",
    "llama",
    "mistral-nemo",
    "mistral-small-3.2",
    "qwen3",
    "qwen3-coder",
    "smollm",
]
ONE_CALL_A_REPLY = {"gpt-oss"}
# What llama.cpp makes user-defined tokens of.
_VISIBLE_IN_GGUF = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    *('<|"|>', "<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"),
}
QUESTION = {"role": "user", "content": "Is it warm?"}


def tool(name, strict=False, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": f"About {name}.", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


TOOLS = [
    tool("weather", required=["city"], city={"type": "string"}, days={"type": "integer"}),
    tool("write", text={"type": "string"}, modes={"type": "array"}, force={"type": "boolean"}),
]


def written(family, *calls):
    """Calls, each a name and arguments, as the family's models write them."""
    dump = functools.partial(json.dumps, ensure_ascii=False)
    objects = [dump({"name": name, "arguments": arguments}) for name, arguments in calls]
    match family:
        case "deepseek":
            each = (f"<|tool call begin|>{n}<|tool sep|>{dump(a)}<|tool call end|>" for n, a in calls)
            return with_deepseeks_letters(f"<|tool calls begin|>{''.join(each)}<|tool calls end|>")
        case "gemma4" | "glm" | "glm-4.7-flash":
            return rendered(family, calls)
        case "gpt-oss":
            ((name, arguments),) = calls
            return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dump(arguments)}"
        case "granite":
            return f"<|tool_call|>[{', '.join(objects)}]"
        case "kimi":
            each = (
                f"<|tool_call_begin|>functions.{name}:{i}<|tool_call_argument_begin|>{dump(arguments)}<|tool_call_end|>"
                for i, (name, arguments) in enumerate(calls)
            )
            return f"<|tool_calls_section_begin|>{''.join(each)}<|tool_calls_section_end|>"
        case "llama":
            return "; ".join(dump({"name": name, "parameters": arguments}) for name, arguments in calls)
        case "mistral-nemo":
            return f"[TOOL_CALLS][{', '.join(objects)}]"
        case "mistral-small-3.2":
            return "".join(
                f"[TOOL_CALLS]{n}[CALL_ID]a1B2c3D4{i}[ARGS]{dump(a)}" for i, (n, a) in enumerate(calls)
            )
        case "qwen3-coder" | "qwen3.5-nothink" | "qwen3.5-think" | "qwen3.6":
            return "\n".join(
                xml(name, **{k: v if isinstance(v, str) else dump(v) for k, v in arguments.items()})
                for name, arguments in calls
            )
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


def with_deepseeks_letters(text):
    return re.sub(r"<\|tool ([a-z ]+)\|>", lambda tag: deepseek_tag(tag[1]), text)


def rendered(family, calls):
    """Calls as the family's own template writes them, with nothing of ours between."""
    entries = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    messages = [{"role": "assistant", "content": "", "tool_calls": entries}]
    (text,), _ = render_jinja_template([messages], chat_template=source_of(family))
    return re.search(r"<\|?tool_call>.*</?tool_call\|?>", text, re.DOTALL)[0]


def xml(function, /, **values):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function={function}>\n{parameters}</function>\n</tool_call>"


def said(family, text):
    return f"<|channel|>final<|message|>{text}" if family == "gpt-oss" else text


def source_of(family):
    if family == "granite":
        with open(hf_hub_download(GRANITE, "tokenizer_config.json"), encoding="utf-8") as config:
            return json.load(config)["chat_template"]
    if family == "smollm":
        return smollm_assets().chat_template
    if family == "glm":  # GLM-4.7-Flash, thinking only when it is asked to
        return "{% set enable_thinking = enable_thinking | default(false) %}" + template("glm-4.7-flash")
    return {"llama": LLAMA, "kimi": KIMI, "deepseek": with_deepseeks_letters(DEEPSEEK)}.get(
        family
    ) or template(family)


@functools.cache
def codec_of(family, flipped=False):
    """With `flipped`, the tags of calls and thinking are special if they were not, and the reverse."""
    if family == "smollm":
        return TextCodec(smollm_assets())
    source = source_of(family)
    tokenizer = Tokenizer.from_file(str(third_party_data("tokenizers/qwen3-4k/tokenizer.json")))
    tags = re.findall(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]+\]|<\w+_of_turn>', source)
    special = {*tags, "<|python_tag|>", "<|constrain|>"}
    plain = set(re.findall(r"</?arg_\w+>|<\uff5c\S+?\uff5c>", source))
    if flipped:
        special, plain = special - _VISIBLE_IN_GGUF | plain, special & _VISIBLE_IN_GGUF
        special |= {tag for tag in ("<tool_call>", "</tool_call>", "<think>", "</think>") if tag in source}
    tokenizer.add_special_tokens(sorted(special))
    tokenizer.add_tokens(sorted(plain))
    stops = frozenset({tokenizer.token_to_id("<|im_end|>")})
    return TextCodec(
        TextAssets(tokenizer, source, {"bos_token": "", "eos_token": "<|im_end|>"}, stops, Sampling())
    )


@functools.cache
def _grammars(codec):
    return Grammars(codec.assets)


def allows(codec, grammar, text):
    """Whether the engine's masks let a model write the text and end its turn."""
    assets, matcher = codec.assets, _grammars(codec).matcher(grammar, ())
    for token in [*ids(assets, text), max(assets.stop_token_ids)]:
        if not matcher.allowed()[token]:
            return False
        matcher.consume(token)
        assert not matcher.failure
    return True


class Exchange:
    """A chat request, and replies to it that the test writes."""

    def __init__(self, family, messages=(QUESTION,), tools=TOOLS, flipped=False, **fields):
        self.family, self.codec = family, codec_of(family, True) if flipped else codec_of(family)
        body = json.dumps({"messages": messages, "tools": tools, **fields}).encode()
        self.job = ParsedChat(body, self.codec, 100_000).job
        (self.request,) = self.job.requests
        self.prompt = self.codec.decode(self.request.prompt)
        self.end_token = max(self.codec.assets.stop_token_ids)

    def pieces(self, tokens, cut_off=False):
        reader = ReplyReader(self.codec, self.request, self.job.reply_format)
        last = Output(tokens[-1], "length") if cut_off else Output(self.end_token, "stop")
        pieces = []
        for output in (*map(Output, tokens[:-1] if cut_off else tokens), last):
            pieces.append(reader.read(output))
            if pieces[-1].finish_reason or pieces[-1].broken_call:
                break
        return pieces

    def read(self, text, cut_off=False):
        return Reply(self.pieces(ids(self.codec.assets, text), cut_off))

    def allows(self, text):
        return allows(self.codec, self.request.grammar, text)

    def sampled(self, choose):
        """The tokens of a reply for which `choose` picks among those that the grammar allows."""
        matcher, tokens = _grammars(self.codec).matcher(self.request.grammar, ()), []
        while (token := int(choose(matcher.allowed().nonzero()[0]))) not in self.codec.assets.stop_token_ids:
            tokens.append(token)
            matcher.consume(token)
            assert not matcher.failure
            assert len(tokens) < 400
        return tokens


class Reply:
    def __init__(self, pieces):
        self.pieces = pieces
        self.parts = merged(part for piece in pieces for part in piece.parts)
        self.finish_reason = pieces[-1].finish_reason
        self.broken_call = pieces[-1].broken_call
        self.reasoning = "".join(piece.reasoning for piece in pieces)
        self.content = "".join(part.text for part in self.parts if isinstance(part, AnswerText))
        self.starts = [part for part in self.parts if isinstance(part, CallStart)]
        self.arguments = [part.text for part in self.parts if isinstance(part, CallArguments)]

    @property
    def calls(self):
        return [
            (start.name, json.loads(text)) for start, text in zip(self.starts, self.arguments, strict=True)
        ]

    def sent_back(self):
        """As by a client that parses the arguments and writes them anew, with the calls' results."""
        calls = [
            {"id": start.id, "function": {"name": name, "arguments": json.dumps(arguments, sort_keys=True)}}
            for start, (name, arguments) in zip(self.starts, self.calls, strict=True)
        ]
        message = {"role": "assistant", "content": self.content or None, "tool_calls": calls}
        results = [
            {"role": "tool", "tool_call_id": c["id"], "content": f"Result {i}"} for i, c in enumerate(calls)
        ]
        return [message | {"reasoning_content": self.reasoning or None}, *results]
