"""Names the call formats, and detects a template's. The command line imports this, so it stays light."""

from collections.abc import Callable

from mlxserve.core.errors import UserError


def deepseek_tag(words: str) -> str:
    """Return one of DeepSeek's tags for tools, which have look-alikes of the bar and the underscore."""
    return f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")


_DEEPSEEK = deepseek_tag("calls begin")
# A template that holds all of a row's marks has that format. The first row wins.
_MARKS = {
    "openai": ("<|channel|>", "<|message|>", "<|call|>"),
    "minimax_m2": ("<minimax:tool_call>",),
    "gemma4": ("<|tool_call>", "<tool_call|>"),
    "function_gemma": ("<start_function_call>",),
    "longcat": ("<longcat_tool_call>",),
    "glm47": ("<tool_call>", "<arg_key>"),
    "pythonic": ("<|tool_call_start|>",),
    "kimi_k2": ("<|tool_calls_section_begin|>",),
    "kimi_k3": ("<|open|>", "<|sep|>"),
    "minicpm5": ('<function name="', '<param name="'),
    "muse_spark": ("<atem:function_calls>",),
    "deepseek_v3": (_DEEPSEEK, "```json"),
    "deepseek_v31": (_DEEPSEEK,),
    "qwen3_coder": ("<tool_call>", "<function=", "<parameter="),
    "mistral": ("[TOOL_CALLS]",),
    "granite": ("<|start_of_role|>", "<|tool_call|>"),
    "hermes": ("<tool_call>",),
    "llama3_json": ("<|start_header_id|>", "ipython"),
}
PARSER_NAMES = tuple(sorted(_MARKS))
# vLLM's other names for the same formats.
_ALIASES = {"qwen3_xml": "qwen3_coder", "glm45": "glm47", "functiongemma": "function_gemma"}


def detect(template: str, is_token: Callable[[str], bool]) -> str | None:
    """Name a template's format. A model that was only given DeepSeek's template lacks its tokens too."""
    if not is_token(_DEEPSEEK):
        template = template.replace(_DEEPSEEK, "")
    return next((name for name, marks in _MARKS.items() if all(mark in template for mark in marks)), None)


def parser_name(given: str) -> str:
    if (name := _ALIASES.get(given, given)) not in _MARKS:
        raise UserError(
            f"There is no tool call parser {given!r}. Use one of {', '.join(PARSER_NAMES)}, "
            "or leave --tool-call-parser out to detect it."
        )
    return name
