"""PlanPreference: how to plan, apart from what."""

from dataclasses import dataclass
from typing import Any

from ..builder.options import checked
from ..core.options import Options


@dataclass(frozen=True, kw_only=True)
class PlanPreference:
    """The options of `contract` that do not change the operation. `device=None` means TENSOROPS_DEVICE, or "auto"."""

    optimize: Any = "auto"
    precision: str = "full"
    device: str | None = None
    engine: str | None = None
    tune: bool = False

    def __post_init__(self) -> None:
        options = self._options()
        vars(self).update(optimize=options.optimize, device=options.device)

    def _options(self, memory_limit: int | str | None = None) -> Options:
        return checked(Options(**vars(self), memory_limit=memory_limit), 0)
