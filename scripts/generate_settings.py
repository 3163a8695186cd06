"""Writes docs/settings.md, the flag tables of docs/vllm.md and the Helm chart's settings."""

import json
import re
from dataclasses import Field
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from disagg.cli.flags import declared, describe
from disagg.common.settings import ServeConfig, SidecarConfig
from disagg.common.settings_base import Group, about, flag
from disagg.common.spellings import parse_usage
from disagg.common.vllm_flags import IGNORED, REFUSED, RENAMED, SHORT

ROOT = Path(__file__).parents[1]
CHART = ROOT / "deploy/helm/disagg"
# The chart sets these itself, from its other values, so its `settings` refuses them.
CHART_GROUPS = Group.FLEET, Group.PARALLELISM, Group.LISTENERS, Group.SECURITY
CHART_NAMES = "model", "device", "drain_seconds"

INTRODUCTION = """\
# Settings

<!-- Written by `make settings` from disagg/common/settings.py. Do not edit. -->

These are the flags of `disagg serve`, `disagg gateway` and `disagg verify`.

For `serve` and `gateway`, each is also a key of `--config FILE.yaml`, with underscores or dashes.
A flag overrides the file. Numbers may be quoted. An unknown or repeated key is an error.
[vLLM's names and forms](vllm.md#flags) work too, and so do sizes such as `128k`.

```yaml
model: moonshotai/Kimi-Linear-48B-A3B-Instruct
decode: 2
kv_cache_dtype: fp8
kernel: {rms_norm: triton}
```

Those marked `chart` are keys of the Helm chart's `settings` value; it sets the others itself.
"""


def in_chart(field: Field[Any]) -> bool:
    return about(field).group not in CHART_GROUPS and field.name not in CHART_NAMES


def reference() -> str:
    """The text of docs/settings.md."""
    serve, sidecar = ({f.name: f for f in declared(c)} for c in (ServeConfig, SidecarConfig))
    ordered = sorted((serve | sidecar).values(), key=lambda f: list(Group).index(about(f).group))
    lines = [INTRODUCTION]
    for group, members in groupby(ordered, lambda field: about(field).group):
        lines += [f"## {group.value}\n", "| Flag | Meaning | Default | For |", "|---|---|---|---|"]
        for field in members:
            metavar, text, default = describe(field)
            usage = "MODEL" if field.name == "model" else f"{flag(field.name)} {metavar}".strip()
            text = re.sub(r"--[a-z-]+", r"`\g<0>`", text)
            default = f"`${about(field).envvar}`" if about(field).envvar else default
            takers = {
                "serve": field.name in serve,
                "gateway": field.name in sidecar,
                "verify": about(field).verify,
                "chart": in_chart(field),
            }
            users = ", ".join(name for name, takes in takers.items() if takes)
            lines.append(f"| `{usage}` | {text} | {default} | {users} |")
        lines.append("")
    return "\n".join(lines)


def json_schema(field: Field[Any]) -> dict[str, Any]:
    """A setting's JSON schema, without null: in Helm, null removes a key."""
    schema = TypeAdapter(field.type).json_schema()
    kinds = [kind for kind in schema.get("anyOf", [schema]) if kind != {"type": "null"}]
    for kind in kinds:
        if "const" in kind:
            kind["enum"] = [kind.pop("const")]
    return kinds[0] if len(kinds) == 1 else {"anyOf": kinds}


def chart_schema(text: str) -> str:
    """values.schema.json, with new properties for `settings`."""
    rows = ",\n".join(
        f'        "{field.name}": {json.dumps(json_schema(field))}'
        for field in filter(in_chart, declared(ServeConfig))
    )
    start = text.index("\n", text.index('"properties"', text.index('"settings"'))) + 1
    return text[:start] + rows + text[text.index("\n      }", start) :]


def chart_configmap(text: str) -> str:
    """The ConfigMap's template, with the keys that it passes on to a sidecar."""
    names = [f.name for f in declared(SidecarConfig) if about(f).group not in CHART_GROUPS]
    return re.sub(r"(?<=pick \$settings )[^|]*", "".join(f'"{name}" ' for name in names), text)


def vllm_page(text: str) -> str:
    """docs/vllm.md, with new rows under the header of each table of flags."""
    short = {long: f" (`{letters}`)" for letters, long in SHORT.items()}

    def names(usage: str) -> str:
        return ", ".join(f"`{f}`{short.get(f, '')}" for f in map(flag, parse_usage(usage)))

    def cell(prose: str) -> str:
        parts = prose.split("`")
        parts[::2] = (re.sub(r"--[a-z-]+", r"`\g<0>`", part) for part in parts[::2])
        return "`".join(parts)

    tables = {
        "| vLLM's flag | Sets |": [(names(old), cell(flag(new))) for old, new in RENAMED.items()],
        "| vLLM's flags | Why |": [(names(rule.flags), cell(rule.text)) for rule in IGNORED],
        "| vLLM's flags | What to do | Accepted values |": [
            (names(rule.flags), cell(rule.text), ", ".join(rule.harmless)) for rule in REFUSED
        ],
    }
    for header, rows in tables.items():
        start = text.index("\n", text.index(header) + len(header) + 1) + 1
        body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        text = text[:start] + body + text[text.index("\n\n", start - 1) + 1 :]
    return text


def generated() -> dict[Path, str]:
    schema, configmap = CHART / "values.schema.json", CHART / "templates/configmap.yaml"
    return {
        ROOT / "docs/settings.md": reference(),
        ROOT / "docs/vllm.md": vllm_page((ROOT / "docs/vllm.md").read_text()),
        schema: chart_schema(schema.read_text()),
        configmap: chart_configmap(configmap.read_text()),
    }


if __name__ == "__main__":
    for file, content in generated().items():
        file.write_text(content)
