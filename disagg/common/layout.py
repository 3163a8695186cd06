"""The parallel layout of one worker. It is plain numbers, so that any process can use it."""

from typing import NamedTuple


class Position(NamedTuple):
    """A rank's place in its worker."""

    group: int  # its data-parallel group
    stage: int  # its pipeline stage; 0 has the first layers
    shard: int  # its tensor-parallel rank


class Layout(NamedTuple):
    """A worker of `data` x `pipeline` x `tensor` ranks, with the sizes that vLLM's flags mean.

    Ranks are numbered by group, then stage, then shard, so each run of `tensor` ranks is a
    tensor-parallel group. A group's stages come last to first: its first rank, the driver, then
    has the LM head, and samples where it schedules.
    """

    tensor: int = 1
    data: int = 1
    pipeline: int = 1
    expert: bool = False  # the ranks of a stage hold whole experts, not a shard of each

    @property
    def ranks(self) -> int:
        return self.data * self.group_ranks

    @property
    def group_ranks(self) -> int:
        """The ranks of one data-parallel group."""
        return self.pipeline * self.tensor

    def position(self, rank: int) -> Position:
        group, within = divmod(rank, self.group_ranks)
        return Position(group, self.pipeline - 1 - within // self.tensor, within % self.tensor)

    def __str__(self) -> str:
        sizes = dict(DP=self.data, TP=self.tensor, PP=self.pipeline)
        names = [f"{name}{size}" for name, size in sizes.items() if size > 1] or ["TP1"]
        return " x ".join(names) + " + EP" * self.expert
