"""Reads a folder's tokenizer.json, and adds the tokens that transformers takes from the other files."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.files import explain_impostor, read_optional_json, read_text
from mlxserve.core.errors import UserError

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer_settings(folder: Path) -> dict[str, Any]:
    """Returns tokenizer_config.json together with special_tokens_map.json, which wins only in old folders."""
    config = read_optional_json(folder / "tokenizer_config.json")
    special = read_optional_json(folder / "special_tokens_map.json")
    return special | config if "added_tokens_decoder" in config else config | special


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the tokens that a template knows by a name, such as `bos_token`."""
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    return {name: content for name, token in named.items() if (content := _content(token))}


def read_tokenizer(folder: Path, settings: Mapping[str, Any]) -> Tokenizer:
    """`add_bos_token` and `add_eos_token` are not read: in transformers 5, tokenizer.json decides."""
    tokenizer = _read_tokenizer_file(folder / "tokenizer.json")
    fields = Fields(settings, str(folder / "tokenizer_config.json"))
    if fields.get("split_special_tokens"):
        raise fields.unsupported(
            "split_special_tokens", "Remove the key: it would split the template's tokens."
        )
    present = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    listed = list(_listed_tokens(folder, fields, present))
    known = present.keys() | {token.content for token in listed}
    listed += [AddedToken(content, special=True) for content in _special(settings) if content not in known]
    # Adding any token rebuilds the matcher of them all, and most folders list the same ones twice.
    if changed := [token for token in listed if repr(token) != repr(present.get(token.content))]:
        tokenizer.add_tokens(changed)
    return tokenizer


def vocab_size_of(tokenizer: Tokenizer) -> int:
    """Returns one more than the highest token id."""
    added = tokenizer.get_added_tokens_decoder()
    return int(max(tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1))


def without_surplus_tokens(tokenizer: Tokenizer, rows: object, needed_text: str) -> Tokenizer:
    """Drops added tokens beyond the model's `rows` of embeddings, such as Gemma 3 1B's image token.

    If `needed_text` holds one, the tokenizer is not this model's, and is left as it is, to be refused.
    """
    if type(rows) is not int or rows < tokenizer.get_vocab_size(with_added_tokens=False):
        return tokenizer
    surplus = [
        token.content for index, token in tokenizer.get_added_tokens_decoder().items() if index >= rows
    ]
    if not surplus or any(content in needed_text for content in surplus):
        return tokenizer
    saved = json.loads(tokenizer.to_str())  # tokenizers has no call that removes a token
    saved["added_tokens"] = [token for token in saved["added_tokens"] if token["id"] < rows]
    return Tokenizer.from_str(json.dumps(saved))


def _read_tokenizer_file(path: Path) -> Tokenizer:
    # Read directly: AutoTokenizer may run a repository's code, and splits SmolLM2's digits differently.
    text = read_text(path)
    if impostor := explain_impostor(text[:256].encode()):
        raise UserError(f"{path} {impostor}")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises plain Exception
        raise UserError(f"{path} is not a valid tokenizer ({error}). Download it again.") from None
    # Some files keep the settings of training, which would cut or pad prompts in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _content(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _special(settings: Mapping[str, Any]) -> list[str]:
    """Returns the special tokens in the order in which transformers gives ids to new ones."""
    named = named_tokens(settings)
    usual = (f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
    contents: list[str | None] = [*map(named.get, usual), *named.values()]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    contents += map(_content, extra if isinstance(extra, list) else ())
    return list(dict.fromkeys(filter(None, contents)))


def _listed_tokens(folder: Path, settings: Fields, present: Mapping[str, AddedToken]) -> Iterator[AddedToken]:
    """Yields those of `added_tokens_decoder`, or else of added_tokens.json, in the order of their ids."""
    if (listed := settings.get("added_tokens_decoder")) is not None:
        if not isinstance(listed, dict) or not all(index.isdecimal() for index in listed):
            raise settings.invalid("added_tokens_decoder", "an object whose keys are token ids")
        entries = settings.section("added_tokens_decoder")
        for entry in map(entries.section, sorted(listed, key=int)):
            flags = {name: entry.flag(name) for name in _TOKEN_FLAGS if entry.get(name) is not None}
            yield AddedToken(entry.text("content"), **flags)
        return
    ids = read_optional_json(path := folder / "added_tokens.json")
    if any(type(index) is not int for index in ids.values()):
        raise UserError(f"{path} should give an id for each token. Mend it or download it again.")
    special = _special(settings.values)
    for content in sorted(ids.keys() - present.keys(), key=ids.__getitem__):
        yield AddedToken(content, special=content in special, normalized=content not in special)
