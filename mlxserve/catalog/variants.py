"""Finds the quantisations among a repository's or a folder's GGUF files, going by the files' names."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from mlxserve.core.errors import UserError
from mlxserve.core.units import format_size

logger = logging.getLogger(__name__)

_FILE = re.compile(r"(?P<stem>.+?)(?:-\d{5}-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)", re.I | re.S | re.A)
_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|MXFP4(?:_MOE)?|NVFP4)(?![A-Z0-9])"
)
# Heads and small models for speculation, which are published beside the model, under these prefixes.
_DRAFT = re.compile(r"(?:^|/)(?:mtp|dflash|dspark|eagle3)(?:/|-[^/]*$)", re.I)
# Near 4 bits first, the usual trade of size for quality; then upwards.
_DEFAULTS = (
    *("Q4_K_M", "Q4_K", "UD-Q4_K_XL", "Q4_K_S", "Q4_0", "Q4_1", "IQ4_XS"),
    *("Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0", "BF16", "F16", "FP16"),
)
_PROJECTOR_TYPES = ("F16", "FP16", "BF16", "Q8_0", "F32")


@dataclass(frozen=True)
class Variant:
    tag: str
    """What follows the colon in MODEL: the quantisation, or the stem where that would be ambiguous."""
    stem: str
    """The file's relative path, without part number and suffix."""
    parts: tuple[str, ...]
    missing: tuple[str, ...]
    size_bytes: int

    def answers_to(self, tag: str) -> bool:
        names = (quantization_in(self.stem) or self.stem, self.stem, *self.parts)
        return tag.casefold() in {name.casefold() for name in names}


def quantization_in(name: str) -> str | None:
    found: list[str] = _QUANTIZATION.findall(name.upper())
    return found[-1] if found else None


def find_variants(sizes: Mapping[str, int]) -> list[Variant]:
    """Return the quantisations, smallest first, given the size of each file by its relative path."""
    by_stem: dict[str, Variant] = {}
    # The shortest name first: a model that is offered both whole and split is taken whole.
    for name in sorted(sizes, key=lambda name: (len(name), name)):
        match = _FILE.fullmatch(name)
        if match is None or not _is_model(match["stem"]):
            continue
        stem, count = match["stem"], int(match["count"] or 0)
        if stem in by_stem and not by_stem[stem].missing:
            continue
        numbered = (f"{stem}-{part:05}-of-{count:05}{match['suffix']}" for part in range(1, count + 1))
        parts = tuple(numbered) or (name,)
        missing = tuple(part for part in parts if part not in sizes)
        size_bytes = sum(sizes.get(part, 0) for part in parts)
        by_stem[stem] = Variant(quantization_in(stem) or stem, stem, parts, missing, size_bytes)
    uses = Counter(variant.tag for variant in by_stem.values())
    variants = [replace(each, tag=each.stem) if uses[each.tag] > 1 else each for each in by_stem.values()]
    return sorted(variants, key=lambda variant: (variant.size_bytes, variant.tag))


def _is_model(stem: str) -> bool:
    name = stem.rpartition("/")[2].lower()
    # "Model-Q4_K_M-imatrix" is a model made with an importance matrix; "Model-imatrix" is the matrix.
    is_matrix = "imatrix" in name and quantization_in(name) is None
    # macOS leaves a "._" file beside each real one on drives that it did not format.
    return not (is_matrix or "mmproj" in stem.lower() or _DRAFT.search(stem) or name.startswith("."))


def choose_projector(names: Collection[str], model: str) -> str | None:
    """Return the mmproj file for one of the models among these files. All are relative paths.

    One from another model could have the right sizes and the wrong weights. So a file that names another
    is never taken, and one that names none only where this model is alone.
    """
    own = _family_name(model)
    is_alone = all(_family_name(each.parts[0]) == own for each in find_variants(dict.fromkeys(names, 0)))
    projectors = [
        name
        for name in names
        if "mmproj" in name.lower() and _FILE.fullmatch(name) and not name.rpartition("/")[2].startswith(".")
    ]
    named = [name for name in projectors if _family_name(name) == own]

    # Such as mmproj-F16, mmproj-model-f16-4B, or a name that lacks only the model's suffix.
    likely = [
        name
        for name in projectors
        if own.startswith(other := _family_name(name)) or other.startswith("MODEL")
    ]

    def rank(name: str) -> tuple[int, str]:
        kind = quantization_in(name)
        return _PROJECTOR_TYPES.index(kind) if kind in _PROJECTOR_TYPES else len(_PROJECTOR_TYPES), name

    return min(named or (likely if is_alone else ()), key=rank, default=None)


def _family_name(path: str) -> str:
    """Return what the names of a model's quantisations and of its projector have in common."""
    name = _FILE.sub(r"\g<stem>", path.rpartition("/")[2]).upper()
    return re.sub(r"MMPROJ|[\W_]", "", _QUANTIZATION.sub("", name))


def variants_named(variants: Sequence[Variant], tag: str) -> list[Variant]:
    """Returns those that `tag` names, or else Unsloth's version of it: UD-Q4_K_M for Q4_K_M."""
    exact = [variant for variant in variants if variant.answers_to(tag)]
    return exact or [variant for variant in variants if quantization_in(variant.stem) == f"UD-{tag.upper()}"]


def choose_variant(model: str, variants: Sequence[Variant], tag: str | None) -> Variant:
    """Choose the quantisation to use. `model` is the name of the repository or folder, for messages."""
    if not variants:
        raise UserError(f"{model} has no GGUF model files. Leave out :{tag}, or choose a GGUF repository.")
    if tag is None:
        matches = _defaults([variant for variant in variants if not variant.missing] or variants)
    else:
        matches = variants_named(variants, tag)
    if len(matches) != 1:
        problem = f"has no {tag}" if tag and not matches else "holds several models"
        choices = ", ".join(f"{variant.tag} ({format_size(variant.size_bytes)})" for variant in variants)
        raise UserError(f"{model} {problem}. Name one of these after a colon: {choices}.")
    if tag is None:
        others = ", ".join(variant.tag for variant in variants if variant is not matches[0])
        hint = f" The others are {others}." if others else ""
        logger.info("No quantisation named: taking %s:%s.%s", model, matches[0].tag, hint)
    elif not matches[0].answers_to(tag):
        logger.info("Taking %s:%s for %s.", model, matches[0].tag, tag)
    return matches[0]


def _defaults(variants: Sequence[Variant]) -> Sequence[Variant]:
    for tag in _DEFAULTS:
        if matches := variants_named(variants, tag):
            return matches
    return variants
