"""Maps a requested reasoning effort to the nearest one that a chat template knows."""

import re
from collections.abc import Callable

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"


def nearest_efforts(source: str, render: Callable[[str], str | None]) -> dict[str, str]:
    """Probes a template. `render` gives its prompt for an effort, or None if it refuses that.

    An effort is known if its prompt differs from a made-up effort's. So is the default, which does
    not differ, but which the source names. A tie goes to the higher effort."""
    if "reasoning_effort" not in source:
        return {}
    default = render("made-up")
    prompts = {effort: render(effort) for effort in EFFORTS}
    known = [n for n, effort in enumerate(EFFORTS) if prompts[effort] not in (default, None)]
    if not known:
        return {}
    named = [n for n in range(1, len(EFFORTS)) if re.search(rf"(?i)\b{EFFORTS[n]}\b", source)]
    known += [n for n in named if default is not None and prompts[EFFORTS[n]] == default]
    nearest = {}
    for n, effort in enumerate(EFFORTS):
        others = [k for k in known if k or not n]  # a little reasoning is never rounded to none
        nearest[effort] = EFFORTS[min(others, key=lambda k: (abs(k - n), -k), default=n)]
    return nearest
