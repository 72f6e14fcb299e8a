"""Every call format, by its name."""

from mlxserve.text.calls.borrowed import Borrowed
from mlxserve.text.calls.format import CallFormat
from mlxserve.text.calls.harmony import Harmony
from mlxserve.text.calls.json_calls import Granite, Hermes, Llama, Mistral
from mlxserve.text.calls.xml_calls import QwenXml

_OWN: dict[str, type[CallFormat]] = {
    "openai": Harmony,
    "qwen3_coder": QwenXml,
    "granite": Granite,
    "hermes": Hermes,
    "llama3_json": Llama,
}


def call_format(name: str, template: str) -> CallFormat:
    if name == "mistral":
        return Mistral(template)
    return _OWN[name]() if name in _OWN else Borrowed(name)
