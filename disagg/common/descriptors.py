"""The limit on open files. A login's is 1,024, and `ray start` passes that on to every actor."""

import resource


def raise_descriptor_limit(most: int = 1 << 16) -> None:
    """Raises `ulimit -n` toward its hard limit, for this process and those that it starts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, most)), hard))
