"""A model as the server knows it."""

from dataclasses import dataclass

from mlxserve.supervisor.client import EngineClient
from mlxserve.text.codec import TextCodec


@dataclass(frozen=True)
class ServedModel:
    name: str
    engine: EngineClient
    codec: TextCodec

    @property
    def max_model_len(self) -> int | None:
        """None until the engine has loaded."""
        info = self.engine.info
        return info.max_model_len if info else None
