"""The formats of quantized weights, and what the parsers of their declarations share."""

from typing import NamedTuple

from disagg.models.fields import Fields
from disagg_kernels.quantized.matrix import Encoding


class Format(NamedTuple):
    """The rows and columns that share a scale. None is all of them."""

    rows: int | None
    columns: int | None
    encoding: Encoding = "fp8"

    @property
    def four_bit(self) -> bool:
        return self.encoding != "fp8"

    def block_of(self, rows: int, columns: int) -> tuple[int, int]:
        return self.rows or rows, self.columns or columns

    def grid_of(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of a matrix's scales."""
        high, wide = self.block_of(rows, columns)
        return -(-rows // high), -(-columns // wide)


TENSOR, CHANNEL = Format(None, None), Format(1, None)
MXFP4, NVFP4 = Format(1, 32, "mxfp4"), Format(1, 16, "nvfp4")
# The patterns of the modules that have each format. The first format to name a module is its own.
Targets = dict[Format, tuple[str, ...]]
LINEARS, EXPERTS = ("Linear",), (r"re:.*\.experts\.",)


def read_blocks(section: Fields, key: str) -> Format:
    sides = section.get(key)
    is_pair = isinstance(sides, list) and len(sides) == 2
    if not is_pair or not all(type(n) is int and n > 0 and n.bit_count() == 1 for n in sides):
        raise section.error(key, "must be two powers of two")
    return Format(*sides)


def read_names(section: Fields, key: str) -> tuple[str, ...]:
    names = section.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise section.error(key, "must be a list of module names")
    return tuple(names)
