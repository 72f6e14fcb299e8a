"""Reads a model's settings by type, with errors that name the file and the key."""

import math
from collections.abc import Mapping
from typing import Any

from mlxserve.core.errors import UserError

_SHOWN_CHARACTERS = 200


class UnsupportedError(UserError):
    """Says that a file is valid, but asks for something that we do not implement."""

    def __init__(self, origin: str, what: str, remedy: str) -> None:
        super().__init__(f"{origin}: {what} is not supported. {remedy}")
        self.what = what


class Fields:
    """Reads one JSON object, or the metadata of a GGUF file. A null counts as missing."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self.origin = origin

    @property
    def values(self) -> Mapping[str, Any]:
        return self._values

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        if (value := self.number(key, default)) != int(value):
            raise self.invalid(key, "a whole number")
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            raise self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str):
            raise self.invalid(key, "text")
        return value

    def whole_numbers(self, key: str) -> list[int]:
        if not isinstance(values := self.get(key, []), list) or any(
            type(value) is not int for value in values
        ):
            raise self.invalid(key, "a list of whole numbers")
        return values

    def section(self, key: str) -> "Fields":
        if not isinstance(value := self.get(key, {}), dict):
            raise self.invalid(key, "an object")
        return Fields(value, f"{self.origin}, in {key}")

    def invalid(self, key: str, wanted: str) -> UserError:
        found = f"is {self._values[key]!r:.{_SHOWN_CHARACTERS}}" if key in self._values else "is missing"
        return UserError(
            f"{self.origin}: {key} {found}, and should be {wanted}. Mend it or download it again."
        )

    def unsupported(self, what: str, remedy: str = "Choose another model.") -> UserError:
        return UnsupportedError(self.origin, what, remedy)
