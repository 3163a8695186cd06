"""The questions of the lm-eval tasks in this folder. They need no download."""

from typing import Any


def questions(**_: Any) -> dict[str, Any]:
    from datasets import Dataset  # type: ignore[import-not-found]

    rows = [
        dict(a=a, b=b, total=a + b, choices=[str(a + b + n - b % 4) for n in range(4)], gold=b % 4)
        for a in range(3, 73, 7)
        for b in range(2, 32, 5)
    ]
    return {"test": Dataset.from_list(rows)}
