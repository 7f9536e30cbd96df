"""PlanPreference: how to plan, apart from what."""

import os
from dataclasses import dataclass
from typing import Any

from ..core.errors import OptionError
from ..cuda.device import parse_device
from ..engines import ENGINES
from ..planner import paths

PRECISIONS = ("full", "tf32", "bf16", "fp16")
DEVICE_VARIABLE = "TENSOROPS_DEVICE"


def check_choice(option: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if not isinstance(value, str | bool | None) or value not in allowed:
        raise OptionError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {value!r:.80}")


def engine_fits(engine: str | None, device: str) -> bool:
    return engine is None or device == "auto" or (device == "cpu") == (engine == "cpu")


@dataclass(frozen=True, kw_only=True)
class PlanPreference:
    """The options of `contract` that do not change the operation. `device=None` means TENSOROPS_DEVICE, or "auto"."""

    optimize: Any = "auto"
    precision: str = "full"
    device: str | None = None
    engine: str | None = None
    tune: bool = False

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)
        check_choice("engine", self.engine, (None, *ENGINES))
        check_choice("tune", self.tune, (False, True))
        vars(self).update(optimize=paths.frozen(self.optimize), device=self._device())

    def _device(self) -> str:
        if self.device is not None:
            if not engine_fits(self.engine, device := parse_device(self.device)):
                raise OptionError(f"engine={self.engine!r} cannot run on device={device!r}")
            return device
        try:
            device = parse_device(os.environ.get(DEVICE_VARIABLE) or "auto")
        except OptionError as error:
            raise OptionError(f"{DEVICE_VARIABLE}: {error}") from None
        return device if engine_fits(self.engine, device) else "auto"
