"""Reading a request's JSON, so that no field that changes the answer is dropped.

A field is one of three kinds. It is declared, and then obeyed. Or it is listed as `unsupported`,
and then refused unless its value asks for nothing. Or it is ignored. Clients add fields of their
own, such as a trace id, and could not work at all if those were refused.
"""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from kvchat.backend.serve.errors import ApiError

# By a field's name, or a pattern such as `guided_*`: the values that ask for nothing.
# The first entry that matches counts.
Unsupported = Mapping[str, tuple[object, ...]]
# These ask for nothing in any field.
_EMPTY: tuple[object, ...] = (None, "", [], {})
# Where a field may have several types, the path of an error also names the type that was tried.
_TYPE_NAME = re.compile(r"(str|bool|int|float)$|[A-Z]|.*\[")


class Fields(BaseModel):
    """One JSON object of a request."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    unsupported: ClassVar[Unsupported] = {}

    def ignored_names(self) -> tuple[str, ...]:
        """The fields that have a value, and are neither declared nor listed as unsupported."""
        given = (name for name, value in (self.model_extra or {}).items() if value not in _EMPTY)
        return tuple(name for name in given if self.neutral_values(name) is None)

    def neutral_values(self, name: str) -> tuple[object, ...] | None:
        """None for a field that is not listed as unsupported."""
        entries = self.unsupported.items()
        return next((values for pattern, values in entries if fnmatchcase(name, pattern)), None)


class ClosedFields(Fields):
    """An object that exists to shape the answer, so any field that is not declared is refused."""

    unsupported: ClassVar[Unsupported] = {"*": (False,)}


_Body = TypeVar("_Body", bound=Fields)


def read_fields(kind: type[_Body], raw: bytes) -> _Body:
    """Raises an ApiError that names the field at fault."""
    try:
        # A client that counts in UTF-16 may cut a character in half, which strict parsers refuse.
        text = json.dumps(json.loads(raw), ensure_ascii=False)
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The request is not valid JSON: {error}.") from None
    try:
        body = kind.model_validate_json(text)
    except ValidationError as error:
        # Of the alternatives for a field, the one that fitted furthest names the real fault.
        fault = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        place = ".".join(step for step in map(str, fault["loc"]) if not _TYPE_NAME.match(step))
        problem = f"{place or 'The request'}: {fault['msg']}."
        raise ApiError(400, problem, param=place or None) from None
    _refuse_unsupported(body, ())
    return body


def refusal(field: str, problem: str) -> ApiError:
    """`problem` goes on from the field's name, as in "is not supported"."""
    return ApiError(400, f"`{field}` {problem}", param=field)


def _refuse_unsupported(value: object, path: tuple[str, ...]) -> None:
    if isinstance(value, list):
        for number, item in enumerate(value):
            _refuse_unsupported(item, (*path, str(number)))
    elif isinstance(value, Fields):
        for name, given in (value.model_extra or {}).items():
            neutral = value.neutral_values(name)
            if neutral is not None and given not in (*_EMPTY, *neutral):
                raise refusal(".".join((*path, name)), "is not supported. Leave it out.")
        for name in type(value).model_fields:
            _refuse_unsupported(getattr(value, name), (*path, name))
