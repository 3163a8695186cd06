"""Structured output other than JSON: a choice of strings, a regular expression or a grammar."""

from typing import NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from disagg.gateway.chat.grammars.lark import quoted
from disagg.gateway.chat.grammars.schemas import SchemaError, check_grammar, check_size
from disagg.gateway.errors import FieldError
from disagg.v1.inference_pb2 import GenerateRequest

FIELDS = "choice", "regex", "grammar"
# Every rule, group and JSON member needs one of these characters. llguidance follows them by
# recursion, and a long chain would overflow its stack.
STRUCTURE, MAX_STRUCTURE = ":,([{", 2000


class Constraint(NamedTuple):
    """A grammar in llguidance's Lark, for the text of a reply."""

    lark: str

    @property
    def rule(self) -> str:
        """The same, as a rule of another grammar."""
        return f"%lark {{\n{self.lark}\n}}"


def has_constraint(request: GenerateRequest) -> bool:
    return any(getattr(request, field) for field in FIELDS)


def read_constraint(request: GenerateRequest) -> Constraint:
    """Compiles the request's choice, regex or grammar, or raises FieldError."""
    field, *others = (name for name in (*FIELDS, "json_schema") if getattr(request, name))
    if others:
        raise FieldError(field, f"cannot go with {others[0]}: give one kind of structured output")
    try:
        check_grammar(lark := _to_lark(request))
    except SchemaError as error:
        raise FieldError(field, f": {error}") from None
    return Constraint(lark)


def _to_lark(request: GenerateRequest) -> str:
    if request.choice:
        check_size(choices := " | ".join(map(quoted, request.choice)))
        return f"start: CHOICE\nCHOICE: {choices}"
    check_size(request.regex, request.grammar)
    if request.regex:
        return f"start: /{regex_to_lark(request.regex, use_ascii='dws')}/"
    _check_structure(request.grammar)
    try:
        lark = any_to_lark(request.grammar)
    except Exception as error:  # the converter raises no narrower type
        raise SchemaError(f"it has no Lark rule `start`, and is not GBNF: {error}") from None
    _check_structure(lark)
    return lark


def _check_structure(grammar: str) -> None:
    if (count := sum(map(grammar.count, STRUCTURE))) > MAX_STRUCTURE:
        raise SchemaError(f"{count} of the characters {STRUCTURE}; the limit is {MAX_STRUCTURE}")
