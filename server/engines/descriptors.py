"""Sharing out the files that a process may have open, which can be as few as 64."""

import resource


def spare_descriptors() -> int:
    """An eighth of the limit: as many as idle databases may hold, and as many again sandboxes."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max((2**20 if limit == resource.RLIM_INFINITY else limit) // 8, 2)
