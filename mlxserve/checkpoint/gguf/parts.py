"""Finds the parts of a split model, NAME-00001-of-00003.gguf and so on. Only the first has its metadata."""

import re
from pathlib import Path

from mlxserve.checkpoint.gguf.header import Header, read_header
from mlxserve.core.errors import UserError

_PART_NAME = re.compile(r"(?P<stem>.*)-[0-9]{5}-of-(?P<count>(?!0{5})[0-9]{5})(?P<suffix>\.(?i:gguf))")
_MISMATCH_REMEDY = "Download all the parts again, from one place, and keep their names."


def part_paths(path: Path) -> list[Path]:
    """Every file of the model that `path` belongs to, in order, going by its name. They may not exist.

    Links are not followed: in the Hugging Face cache only the links have the parts' names.
    """
    if (match := _PART_NAME.fullmatch(path.name)) is None:
        return [path]
    return [
        path.with_name(f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}")
        for number in range(1, int(match["count"]) + 1)
    ]


def read_parts(path: Path) -> list[Header]:
    """Return the headers of all the parts, given any one of them."""
    given = read_header(path)
    # Merging parts leaves a count of zero behind.
    if not given.fields.get("split.count") or (count := given.fields.count("split.count")) == 1:
        return [given]
    paths = part_paths(path)
    if len(paths) != count or path not in paths:
        raise UserError(
            f"{path} is one of {count} parts, but its name does not say so. "
            f"Put the parts in one folder, named like NAME-00001-of-{count:05}.gguf."
        )
    if missing := [part for part in paths if not part.exists()]:
        raise UserError(
            f"{missing[0]} is missing ({count - len(missing)} of the model's {count} parts are there). "
            "Download every part into that folder."
        )
    headers = [given if part == path else read_header(part) for part in paths]
    _check_one_set(headers)
    return headers


def _check_one_set(headers: list[Header]) -> None:
    first = headers[0]
    expected = first.fields.count("split.tensors.count")
    for index, header in enumerate(headers):
        found = [header.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if found != [index, len(headers), expected]:
            raise UserError(f"{header.path} is not part {index + 1} of this model. {_MISMATCH_REMEDY}")
    if (total := sum(len(header.tensors) for header in headers)) != expected:
        raise UserError(
            f"{first.path}: the parts hold {total:,} tensors, not {expected:,}. {_MISMATCH_REMEDY}"
        )
