"""A forked child of the trainer must neither use what the trainer leased nor keep it alive."""

import os
import weakref
from typing import Protocol


class Owned(Protocol):
    def disown(self) -> None:
        """Called in the child: close its copies of descriptors, and tell no one."""


_owned: weakref.WeakSet[Owned] = weakref.WeakSet()
disown_on_fork = _owned.add


def _disown_all() -> None:
    for each in list(_owned):
        each.disown()
    _owned.clear()


os.register_at_fork(after_in_child=_disown_all)
