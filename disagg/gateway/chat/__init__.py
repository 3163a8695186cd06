"""Chat templates, tool-call and reasoning parsers, and grammars for structured output."""
