"""What the roads tell of a call while a profile is open: which executables ran it, or who was handed it and why."""

import threading
from dataclasses import dataclass, field
from typing import Any

from .. import native
from ..runtime.linking import Executable

# The open profiles. The compiled path reads this very list.
profiles: list[Any] = []


@dataclass(eq=False)
class Note:
    where: str = ""  # the line of the user's code
    executables: list[Executable] = field(default_factory=list)
    framework: str = ""
    reason: str = ""


class _Observed(threading.local):
    note: Note | None = None  # of the outermost call that this thread is in, if that is observed


observed = _Observed()


def is_observing() -> bool:
    return observed.note is not None


def ran(executable: Executable | None) -> None:
    if profiles and executable and observed.note:
        observed.note.executables.append(executable)


def handed_back(framework: str, reason: str) -> None:
    """The first reason stands, since a framework may pass the call to us again."""
    if profiles and observed.note and not observed.note.reason:
        observed.note.framework, observed.note.reason = framework, reason


if native.call_path:
    native.call_path.know_observers(profiles, is_observing, ran)
