"""What the client refuses before it calls. tests/gateway has its calls."""

import pytest

from disagg.client import Client

MESSAGE = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    ("prompt", "options", "kind", "complaint"),
    [
        (b"Hi", {}, TypeError, "prompt: .* not bytes"),
        (None, {}, TypeError, "prompt: .* not NoneType"),
        (MESSAGE, {}, TypeError, "prompt: .* not dict"),
        ([MESSAGE, 5], {}, TypeError, "prompt: messages cannot be mixed"),
        (["Hi"], {}, TypeError, "prompt: "),
        ([1, -2], {}, ValueError, "prompt: .*-2"),
        ("\ud800", {}, ValueError, "prompt: "),
        ([MESSAGE | {"author": "x"}], {}, ValueError, 'prompt: .*"author"'),
        ("Hi", {"top_k": -1}, ValueError, "top_k: .*-1"),
        ("Hi", {"temperature": "hot"}, TypeError, "temperature: "),
        ("Hi", {"heat": 1}, TypeError, "unknown option 'heat'"),
    ],
)
def test_a_bad_argument_is_named(prompt, options, kind, complaint, tmp_path):
    with Client(f"unix:{tmp_path}/none") as client, pytest.raises(kind, match=complaint):
        client.generate(prompt, **options)
