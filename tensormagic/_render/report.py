"""The behaviour that every report shares."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .document import Block
from .html import to_html
from .text import to_text

if TYPE_CHECKING:
    import pandas

# Marks a field that only serves the display, so that to_dict() leaves it out.
DISPLAY_ONLY = {"display_only": True}


class Report(ABC):
    """Plain data that shows itself as text and as HTML. Subclasses are dataclasses."""

    @abstractmethod
    def _document(self) -> Sequence[Block]: ...

    @abstractmethod
    def _records(self) -> Sequence[Any]:
        """The rows of to_frame(), as dataclasses or dicts."""

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON data. NaN and infinities become the strings "nan", "inf" and "-inf"."""
        return {name: _json(value) for name, value in public_fields(self).items()}

    def to_frame(self) -> pandas.DataFrame:
        """The report's main table."""
        import pandas

        return pandas.DataFrame([row if isinstance(row, dict) else public_fields(row) for row in self._records()])

    def __repr__(self) -> str:
        return to_text(self._document())

    def _repr_html_(self) -> str:
        return to_html(self._document())


def public_fields(record: Any) -> dict[str, Any]:
    fields = dataclasses.fields(record)
    return {field.name: getattr(record, field.name) for field in fields if not field.metadata.get("display_only")}


def _json(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, (str, int)):
        return value
    if dataclasses.is_dataclass(value):
        value = public_fields(value)
    if isinstance(value, Mapping):
        return {str(key): _json(item) for key, item in value.items()}
    return [_json(item) for item in value]
