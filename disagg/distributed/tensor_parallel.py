"""Where a rank stands in its worker's layout, and its shard of each tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from disagg.common.errors import ConfigError
from disagg.common.layout import Layout
from disagg.distributed.collectives import Axis


@dataclass(frozen=True)
class Share:
    """One rank's shard of an axis: `count` of `whole`, from `start`."""

    whole: int
    start: int
    count: int

    @staticmethod
    def of(axis: "int | Share") -> "Share":
        return axis if isinstance(axis, Share) else Share(axis, 0, axis)

    @property
    def slice(self) -> slice:
        return slice(self.start, self.start + self.count)

    def __mul__(self, width: int) -> "Share":
        """Scales a shard of heads to one of their channels."""
        return Share(self.whole * width, self.start * width, self.count * width)


@dataclass(frozen=True)
class Ranks(Axis):
    """A rank's tensor-parallel axis, which most layers use, together with its other two."""

    data: Axis = Axis()  # noqa: RUF009
    pipeline: Axis = Axis()  # noqa: RUF009
    whole_experts: bool = False

    @classmethod
    def of(
        cls, layout: Layout, rank: int, join: Callable[[str, Sequence[int]], Axis] | None = None
    ) -> "Ranks":
        """`join` makes an axis from its name and its ranks. Without it no step can run."""
        positions, axes = [layout.position(n) for n in range(layout.ranks)], []
        for name, varying in (("tensor", "shard"), ("data", "group"), ("pipeline", "stage")):
            line = (positions[rank]._replace(**{varying: n}) for n in range(getattr(layout, name)))
            members = [positions.index(position) for position in line]
            axes.append(join(name, members) if join else Axis(members.index(rank), len(members)))
        tensor, data, pipeline = axes
        return cls(**vars(tensor), data=data, pipeline=pipeline, whole_experts=layout.expert)

    @property
    def is_driver(self) -> bool:
        """Whether this rank samples: the first of its group's last pipeline stage."""
        return self.rank == 0 and self.pipeline.rank == self.pipeline.size - 1

    def share(self, whole: int, what: str) -> Share:
        if whole % self.size:
            raise ConfigError(f"--tensor-parallel {self.size} does not divide the {whole} {what}")
        count = whole // self.size
        return Share(whole, self.rank * count, count)

    def share_or_copy(self, whole: int, what: str) -> Share:
        """As `share`, except that more ranks than there are heads each get a copy of one."""
        if whole < self.size and self.size % whole == 0:
            return Share(whole, self.rank * whole // self.size, 1)
        return self.share(whole, what)

    def experts(self, count: int, width: int) -> tuple[range, Share]:
        """This rank's experts and its shard of their width. A stage's ranks divide one of the two,
        over all data-parallel groups."""
        rank, size = self.data.rank * self.size + self.rank, self.data.size * self.size
        if self.whole_experts:
            if count < size:
                raise ConfigError(f"--expert-parallel: {size} ranks share only {count} experts")
            return range(count * rank // size, count * (rank + 1) // size), Share.of(width)
        if self.data.size == 1:
            return range(count), self.share(width, "channels of each expert")
        if width % size:
            raise ConfigError(
                f"--data-parallel times --tensor-parallel, {size}, does not divide the {width} "
                "channels of each expert: add --expert-parallel"
            )
        return range(count), Share(width, rank * width // size, width // size)


ONE_RANK = Ranks()
