"""What a model family declares: how to build it, and its config's defaults."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from disagg.models.fields import Aliases, Fields
from disagg.models.model import Model
from disagg.models.scope import Scope
from disagg_kernels.packing import ScaleFormat

SILU = "silu", "swish"


class Family(NamedTuple):
    build: Callable[[Scope, Fields], Model]
    # transformers' values for keys that a config may leave out. Widths have none: a wrong guess
    # would only come back as a puzzling tensor shape.
    defaults: Mapping[str, Any]
    aliases: Aliases | None = None
    # The default for a packed MLA cache; None for a family without MLA.
    scale_format: ScaleFormat | None = None
    activations: tuple[str, ...] = SILU
