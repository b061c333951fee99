"""Types for settings, which carry the values that they allow. A config is checked against them."""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from pydantic import GetCoreSchemaHandler, GetPydanticSchema
from pydantic_core import CoreSchema, core_schema


class Range(NamedTuple):
    description: str  # completes "config.KEY must be ..."
    contains: Callable[[Any], bool]

    def __get_pydantic_core_schema__(self, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        checked = core_schema.no_info_after_validator_function(self._checked, handler(kind))
        message = self.description + " and a whole number" * (kind is int)
        return core_schema.custom_error_schema(checked, "range", custom_error_message=message)

    def _checked(self, value: Any) -> Any:
        if not self.contains(value):
            raise ValueError(value)
        return value


def each(description: str, test: Callable[[Any], bool], length: int | None = None) -> Range:
    """Returns the range of tuples whose items all pass `test`: `length` of them, or else at least one."""
    return Range(
        description, lambda items: len(items) == (length or len(items) or 1) and all(map(test, items))
    )


def is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, int) and value >= least


Unchecked = GetPydanticSchema(lambda _, handler: handler(Any))
"""Annotates a setting that other code checks and converts."""
OptionalText = Annotated[
    str,
    GetPydanticSchema(
        lambda _, handler: core_schema.no_info_after_validator_function(
            lambda x: x or "", handler(str | None)
        )
    ),
]
"""None unsets it, as "" does."""
Natural = Annotated[int, Range("from 0 to 2³¹ - 1", lambda x: 0 <= x < 2**31)]
Count = Annotated[int, Range("at least 1", is_count)]
TwoOrMore = Annotated[int, Range("at least 2", lambda x: is_count(x, 2))]
Positive = Annotated[float, Range("above 0", lambda x: 0 < x < math.inf)]
NonNegative = Annotated[float, Range("0 or more", lambda x: 0 <= x < math.inf)]
Fraction = Annotated[float, Range("from 0 to 1", lambda x: 0 <= x <= 1)]
Share = Annotated[float, Range("above 0 and up to 1", lambda x: 0 < x <= 1)]
BelowOne = Annotated[float, Range("from 0 to below 1", lambda x: 0 <= x < 1)]
BelowHalf = Annotated[float, Range("from 0 to below 0.5", lambda x: 0 <= x < 0.5)]
Size = Annotated[tuple[int, int], each("a height and a width in pixels", is_count, 2)]
TwoShares = Annotated[tuple[float, float], each("two fractions above 0 and up to 1", lambda x: 0 < x <= 1, 2)]
Interval = Annotated[tuple[float, float], each("two numbers above 0", lambda x: x > 0, 2)]
LayerSizes = Annotated[tuple[int, ...], each("one or more layer sizes", is_count)]
