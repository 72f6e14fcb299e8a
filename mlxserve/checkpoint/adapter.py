"""Reads the config and the tensor table of a LoRA adapter, as mlx-lm or PEFT saves it."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.files import read_json
from mlxserve.checkpoint.layer_spec import FLOAT32_BYTES
from mlxserve.checkpoint.quantization import within_decoder
from mlxserve.checkpoint.safetensors import read_header
from mlxserve.core.errors import UserError

MERGE_REMEDY = "Merge it into the model first, with `mlx_lm.fuse` or PEFT's merge_and_unload."
_CONFIG_FILE, _MLX_FILE, _PEFT_FILE = (
    "adapter_config.json",
    "adapters.safetensors",
    "adapter_model.safetensors",
)
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[ab]|[AB](?=\.weight))(?:\.weight)?"
)
# Each changes more than the product of two matrices does.
_OTHER_PEFT_OPTIONS = (
    "use_dora",
    "use_qalora",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)
# These starts take the adapter's first values out of the model's own weights.
_CHANGES_THE_MODEL = ("pissa", "olora", "corda", "loftq")
# Where modules are joined, each has zeros for the ranks of the others. At most four are.
_MOST_JOINED = 4


@dataclass(frozen=True)
class LoraPair:
    """Names the two tensors of one module, by the matrix that meets the input and the one after it."""

    module: str
    down: str
    up: str
    scale: float
    """PEFT's is still to be divided by the rank, to the power `Adapter.rank_power`."""


@dataclass(frozen=True)
class Adapter:
    """Describes a LoRA adapter before its weights are read."""

    folder: Path
    weights: Path
    tensors: Mapping[str, TensorEntry]
    pairs: Mapping[str, LoraPair]
    """By `within_decoder` of their modules."""
    rank_power: float

    @property
    def is_peft(self) -> bool:
        return self.weights.name == _PEFT_FILE

    @property
    def most_loaded_bytes(self) -> int:
        """It takes at most this much memory beside the weights."""
        sizes = {name: math.prod(entry.shape) * FLOAT32_BYTES for name, entry in self.tensors.items()}
        return sum(sizes[pair.down] + _MOST_JOINED * sizes[pair.up] for pair in self.pairs.values())

    def digest(self) -> str:
        """Return a hash of its contents, since training writes each new adapter over the last."""
        with self.weights.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update((self.folder / _CONFIG_FILE).read_bytes())
        return digest.hexdigest()


def read_adapter(folder: Path) -> Adapter:
    weights = next((folder / name for name in (_MLX_FILE, _PEFT_FILE) if (folder / name).is_file()), None)
    if weights is None:
        raise UserError(
            f"--adapter-path {folder} is no folder with {_MLX_FILE} or {_PEFT_FILE}. Give the folder that "
            "mlx-lm or PEFT saved."
        )
    config = Fields(read_json(folder / _CONFIG_FILE), str(folder / _CONFIG_FILE))
    is_peft = weights.name == _PEFT_FILE
    _refuse_other_kinds(config, is_peft)
    try:
        tensors = read_header(weights)
    except OSError as error:
        raise UserError(f"Cannot read {weights}: {error.strerror}. Check its permissions.") from None
    halves: dict[str, dict[str, str]] = {}
    for name in tensors:
        if (match := _TENSOR.fullmatch(name)) is None:
            raise UserError(f"{weights} holds {name:.200}, which is not a matrix of LoRA. {MERGE_REMEDY}")
        halves.setdefault(match["module"], {})[match["half"].lower()] = name
    if not halves or any(len(each) != 2 for each in halves.values()):
        raise UserError(f"{weights} lacks some of LoRA's matrices. Save the adapter again.")
    pairs = {
        within_decoder(module): LoraPair(module, names["a"], names["b"], _scale(config, module, is_peft))
        for module, names in halves.items()
    }
    rank_power = 0 if not is_peft else 0.5 if config.flag("use_rslora") else 1
    return Adapter(folder, weights, tensors, pairs, rank_power)


def _refuse_other_kinds(config: Fields, is_peft: bool) -> None:
    kind = config.text("peft_type" if is_peft else "fine_tune_type", "lora")
    if kind.lower() != "lora":
        raise config.unsupported(f"an adapter of the type {kind!r:.40}", MERGE_REMEDY)
    if option := next(filter(config.get, _OTHER_PEFT_OPTIONS), None):
        raise config.unsupported(option, MERGE_REMEDY)
    if (start := str(config.get("init_lora_weights"))).lower().startswith(_CHANGES_THE_MODEL):
        raise config.unsupported(f"init_lora_weights = {start:.40}", MERGE_REMEDY)


def _scale(config: Fields, module: str, is_peft: bool) -> float:
    if not is_peft:
        return config.section("lora_parameters").number("scale")
    # PEFT adapts a stack of experts as a parameter, and wraps the first of the two once more.
    if module.endswith((".experts", ".experts.base_layer")):
        part = "gate_up_proj" if module.endswith("base_layer") else "down_proj"
        module = f"{module.removesuffix('.base_layer')}.{part}"
    patterns = config.section("alpha_pattern")
    try:
        key = next((each for each in patterns.values if re.fullmatch(rf"(.*\.)?({each})", module)), None)
    except re.error:
        raise config.invalid("alpha_pattern", "keyed by names or regular expressions") from None
    return patterns.number(key) if key else config.number("lora_alpha", 8)
