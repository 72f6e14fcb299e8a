"""Finds the vision tower that goes with a model, in either format."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mlxserve.checkpoint.adapter import MERGE_REMEDY, read_adapter
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.files import read_optional_json
from mlxserve.checkpoint.overrides import read_model_config
from mlxserve.checkpoint.safetensors import read_tensor_table, shard_names
from mlxserve.checkpoint.vision.config import TowerCheckpoint
from mlxserve.checkpoint.vision.families import ImageLimitError, TowerFamily, TowerSource, tower_family
from mlxserve.checkpoint.vision.names import is_in_tower, stored_names
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings

logger = logging.getLogger(__name__)

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def find_tower(
    settings: EngineSettings, model: object, on_fault: Callable[[UserError], object] = lambda error: None
) -> TowerCheckpoint | None:
    """Return the tower to load with a model of this config, if it has one.

    A faulty tower must not stop a model whose user never asked for it. `on_fault` is then told why.
    """
    if settings.tower == "off" or settings.ranks:
        return None
    try:
        tower = _open(settings, model)
    except UserError as error:
        if settings.tower == "required" or isinstance(error, ImageLimitError):
            raise
        on_fault(error)
        return None
    if tower is None or tower.tensors is None:
        return tower
    return replace(tower, config=replace(tower.config, joins_qkv="v.blk.0.attn_qkv.weight" in tower.tensors))


def warn_of_no_tower(error: UserError) -> None:
    logger.warning("The model runs without its vision tower, so it reads no images. %s", error)


def _open(settings: EngineSettings, model: object) -> TowerCheckpoint | None:
    path, mmproj = settings.model_path, settings.mmproj_path
    if mmproj and path.is_dir():
        raise UserError(f"--mmproj is for GGUF models, and {path} is a folder. Leave the flag out.")
    if not isinstance(model, ModelConfig) or (family := tower_family(model)) is None:
        if mmproj:
            raise UserError(
                f"{mmproj} cannot be used: only SmolVLM, Gemma and Qwen 3-VL or 3.5 read images here."
            )
        return None
    if path.is_dir():
        tower = _read_folder(path, model, family, settings)
    elif mmproj or not family.needs_mmproj:
        # The gguf package brings NumPy, YAML and more, which a safetensors model need not wait for.
        from mlxserve.checkpoint.gguf.tower import read_gguf_tower

        tower = read_gguf_tower(path, mmproj, model, family, settings.image_max_tokens)
    else:
        return None
    adapter = read_adapter(settings.adapter_path) if tower and settings.adapter_path else None
    if adapter and any(is_in_tower(f"{pair.module}.weight") for pair in adapter.pairs.values()):
        raise UserError(f"{adapter.folder} adapts the tower too, which is not supported. {MERGE_REMEDY}")
    return tower


def _read_folder(
    folder: Path, model: ModelConfig, family: TowerFamily, settings: EngineSettings
) -> TowerCheckpoint | None:
    fields = Fields(*read_model_config(folder, settings.hf_overrides))
    if fields.get("vision_config") is None:
        return None
    tensors, names = None, {}
    if all((folder / name).exists() for name in shard_names(folder)):
        stored = read_tensor_table(folder)
        if not (names := stored_names(stored)):  # mlx-lm's conversions drop it, and keep its config
            return None
        tensors = {ours: stored[name] for ours, name in names.items()}
    own, joint = (Fields(read_optional_json(folder / name), str(folder / name)) for name in PROCESSOR_FILES)
    processor = joint.section("image_processor") if joint.get("image_processor") else own
    config = family.describe(TowerSource(fields, processor, model.hidden_size, settings.image_max_tokens))
    return TowerCheckpoint(folder, config, tensors, names)
