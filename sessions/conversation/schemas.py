"""JSON schemas that a reply must follow. The engine enforces one, and this checks both ends."""

import json
from collections.abc import Iterator, Mapping

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError, best_match
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from kvchat.sessions.arguments import check_type
from kvchat.sessions.chat.records import Message
from kvchat.sessions.errors import InputError, SchemaViolation

_HINT = (
    'Give a JSON schema, such as {"type": "object", "properties": {"age": {"type": "integer"}}}.'
)
_LONGEST_CAUSE = 200


def checked_schema(schema: Mapping[str, object]) -> dict[str, object]:
    """A copy that holds only JSON. Raises InputError for what is no schema."""
    check_type("schema", schema, Mapping)
    try:
        plain: dict[str, object] = json.loads(json.dumps(dict(schema), allow_nan=False))
        validator = _validator(plain)
        validator.check_schema(plain)
    except SchemaError as error:
        cause = f"{error.json_path}: {error.message[:_LONGEST_CAUSE]}"
        raise InputError(f"The schema is wrong at {cause}.", _HINT) from error
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The schema is not plain JSON: {error}.", _HINT) from error
    # To the standard an example of the answer is a schema too, one that allows anything.
    if plain and not plain.keys() & validator.VALIDATORS.keys():
        raise InputError("The schema has no keyword such as `type`, so it asks nothing.", _HINT)
    for reference in _references(plain):
        if not reference.startswith("#"):
            hint = "Copy that schema in under $defs."
            raise InputError(f"The schema refers to another document, {reference}.", hint)
    return plain


def check_reply(reply: Message, schema: dict[str, object]) -> None:
    """Raises SchemaViolation: a reply can be cut off, and a server can ignore keywords."""
    try:
        error = best_match(_validator(schema).iter_errors(json.loads(reply.text)))
    except (ValueError, RecursionError) as failure:
        if reply.run and reply.run.finish_reason == "length":
            problem = "The reply reached its length limit before its JSON was complete."
            raise SchemaViolation(problem, "Raise max_tokens, or ask for less.") from failure
        if reply.warning:
            raise SchemaViolation(f"The reply was {reply.warning}.", "Ask again.") from failure
        hint = "The server may not enforce schemas. Use kvchat's own engine, or ask for JSON."
        raise SchemaViolation("The reply is not JSON.", hint) from failure
    except Unresolvable as failure:
        raise InputError(f"The schema's reference {failure.ref} leads nowhere.", _HINT) from failure
    if error:
        cause = f"{error.json_path}: {error.message[:_LONGEST_CAUSE]}"
        hint = "The engine does not enforce that keyword. Say so in the question, or ask again."
        raise SchemaViolation(f"The reply breaks the schema at {cause}.", hint)


def _validator(schema: dict[str, object]) -> Validator:
    # With an empty registry, no reference is ever fetched.
    return validator_for(schema, Draft202012Validator)(schema, registry=Registry())


def _references(value: object) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _references(each)
