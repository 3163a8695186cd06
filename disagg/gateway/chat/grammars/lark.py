"""Grammar builder for llguidance's dialect of Lark. Methods return grammar expressions."""

import json
from collections.abc import Iterable

from disagg.gateway.chat.grammars.schemas import Schema, SchemaError, check_grammar, json_rule
from disagg.tokenizer.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"
# An argument that has a reference is compiled with the whole of its tool's schema.
MAX_TRIED_BYTES = 2 << 20


class Lark:
    """Collects a grammar's rules. The lexer is greedy and never backtracks, so adjacent text must
    be one literal: two would fail wherever the first also starts a longer alternative."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._rules = tokenizer, dict[tuple[str, str], str]()
        self._tried_bytes = 0

    def literal(self, text: str) -> str:
        parts = self._tokenizer.split(text)
        return " ".join(f"<[{p}]>" if isinstance(p, int) else quoted(p) for p in parts)

    def until(self, marker: str) -> str:
        """Matches any text up to and including the first `marker`."""
        first, *rest = self._tokenizer.split(marker)
        if isinstance(first, str) and not rest:
            return self._define("text", f"{ANY_TEXT} {quoted(first)}", "[lazy]")
        lead = first if isinstance(first, str) else ""
        text = self._define("TEXT", f"{self.without(marker)} {quoted(lead) if lead else ''}")
        return f"{text} {self.literal(marker[len(lead) :])}"

    def without(self, marker: str) -> str:
        return self._define("TEXT", f"{ANY_TEXT} & ~({ANY_TEXT} {quoted(marker)} {ANY_TEXT})")

    def not_starting_with(self, text: str) -> str:
        return self._define("TEXT", rf"{ANY_TEXT} & ~(/\s*/ {quoted(text)} {ANY_TEXT})")

    def json(self, schema: Schema, strict: bool) -> str:
        return self.rule(json_rule(schema, strict))

    def is_satisfiable(self, schema: Schema, strict: bool) -> bool:
        """Whether any value matches the schema. Raises SchemaError if the schema is invalid."""
        rule = json_rule(schema, strict)
        self._tried_bytes += len(rule)
        if self._tried_bytes > MAX_TRIED_BYTES:
            raise SchemaError(f"its arguments expand to over {MAX_TRIED_BYTES} bytes of schema")
        try:
            check_grammar(f"start: {rule}")
        except SchemaError as error:
            if "Unsatisfiable" not in str(error):
                raise
            return False
        return True

    def one_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def grammar(self, start: str) -> str:
        rules = (f"{name}{how}: {body}" for (body, how), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def _define(self, kind: str, body: str, how: str = "") -> str:
        return self._rules.setdefault((body, how), f"{kind}_{len(self._rules)}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
