"""Keeps a fork away from the moments at which it would hang somebody."""

import os
import threading

# Held around first imports, libraries' own locks and open pipes, none of which a child could ever free.
no_fork = threading.RLock()


def guard_forks() -> None:
    """Have a fork wait for `no_fork` before it runs any handler registered so far."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release)


guard_forks()
