"""The request fields that /set changes."""

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mlxserve.core.errors import UserError


class Settings(BaseModel):
    """None leaves a field to the endpoint. Saved chats hold these, so a range may widen but never narrow."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float | None = Field(default=None, ge=0, le=2, description="a number from 0 (greedy) to 2")
    top_p: float | None = Field(default=None, gt=0, le=1, description="a number above 0, up to 1 (off)")
    top_k: int | None = Field(default=None, ge=0, description="a whole number from 0 (off)")
    min_p: float | None = Field(default=None, ge=0, le=1, description="a number from 0 (off) to 1")
    repetition_penalty: float | None = Field(default=None, gt=0, description="a number above 0 (1 is off)")
    presence_penalty: float | None = Field(default=None, ge=-2, le=2, description="a number from -2 to 2")
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2, description="a number from -2 to 2")
    max_tokens: int | None = Field(default=None, ge=1, description="a whole number from 1")
    seed: int | None = Field(default=None, ge=0, lt=2**63, description="a whole number from 0, below 2^63")

    def chosen(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)

    def changed(self, name: str, value: str | None) -> "Settings":
        try:
            return Settings.model_validate(self.chosen() | {name: value})
        except ValidationError:
            raise UserError(f"{name} takes {ALLOWED[name]}, not {value}.") from None


ALLOWED = {name: field.description or "" for name, field in Settings.model_fields.items()}


def setting_name(typed: str) -> str:
    name = typed.lower().replace("-", "_")
    if name not in ALLOWED:
        raise UserError(f"There is no setting {typed}. Choose from {', '.join(ALLOWED)}.")
    return name
