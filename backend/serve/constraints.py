"""What a request demands of its reply's text: a JSON schema, one of some choices, or a grammar.

The engine enforces these with a grammar, but skips schema keywords that it cannot express, such as
`minimum: 5000.5`. So the finished reply is checked too.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError, best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from kvchat.backend.serve.fields import refusal

MAX_CAUSE_CHARACTERS = 200


@dataclass(frozen=True)
class Constraint:
    """Has a schema or a grammar."""

    # The request's field that asked for it, for errors.
    field: str
    schema: Mapping[str, object] | None = None
    # In llama.cpp's notation, GBNF.
    grammar: str | None = None
    # All the texts that the grammar allows, if it was made from a list.
    choices: tuple[str, ...] = ()
    # False if the client takes a reply that misses the schema.
    is_strict: bool = True

    def check(self, text: str, begun: str = "") -> None:
        """Raises ApiError for a finished text that the client must not be given as a success.

        `begun` is the start of a reply that was continued. It may be part of what was asked for.
        """
        if self.is_strict and (fault := self._fault_in(text)) and self._fault_in(begun + text):
            advice = "The engine does not enforce that. Say it in the prompt too, or ask again."
            raise refusal(self.field, f"was broken by the model's reply: {fault}. {advice}")

    def _fault_in(self, text: str) -> str | None:
        if self.choices and text.strip() not in map(str.strip, self.choices):
            return "it is none of the choices"
        if self.schema is None:
            return None
        # An empty schema asks for any object. With an empty registry, no reference is fetched.
        schema = self.schema or {"type": "object"}
        validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        try:
            error = best_match(validator.iter_errors(json.loads(text)))
        except (ValueError, RecursionError):
            return "it is not JSON"
        except Unresolvable as failure:
            return f"the schema's reference {failure.ref} leads nowhere"
        return f"at {error.json_path}, {error.message[:MAX_CAUSE_CHARACTERS]}" if error else None


def schema_constraint(
    field: str, schema: Mapping[str, object], is_strict: bool = True
) -> Constraint:
    """Raises ApiError if a strict schema is not valid, since no reply could be checked with it."""
    if not is_strict:
        return Constraint(field, schema, is_strict=False)
    try:
        validator_for(schema, Draft202012Validator).check_schema(dict(schema))
    except SchemaError as error:
        cause = f"at {error.json_path}, {error.message[:MAX_CAUSE_CHARACTERS]}"
        raise refusal(field, f"has no valid JSON schema: {cause}.") from None
    except (TypeError, AttributeError, RecursionError):
        raise refusal(field, "has a malformed `$schema`, or is nested too deeply.") from None
    return Constraint(field, schema)


def choice_constraint(field: str, choices: Sequence[str]) -> Constraint:
    return Constraint(
        field, grammar=f"root ::= {' | '.join(map(_literal, choices))}", choices=tuple(choices)
    )


def _literal(text: str) -> str:
    """A GBNF string. Writing every character as its code leaves nothing to escape."""
    return '"' + "".join(f"\\U{ord(character):08X}" for character in text) + '"'
