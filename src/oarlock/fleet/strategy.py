"""How workers share the training."""

import difflib
from typing import Any, Literal, Self

import pydantic

from oarlock.errors import ConfigError


class DistributedStrategy(pydantic.BaseModel):
    """How workers share the training. The job file's `[strategy]` takes the same keys.

    Attributes:
        mode: "sync" computes what one process computes. In "async" no step waits for another worker.
            In "geo" workers also train copies of their rows, and exchange differences every `k_steps`.
            The last two need servers.
        k_steps: In "geo", the steps between exchanges.
        max_ahead: In "async" and "geo", how many steps a worker may run ahead of the slowest. None is no limit.
        on_nonfinite: What a step does when a gradient holds NaN or infinity. It never updates anything;
            "raise" stops with a `NonFiniteError`, and "skip" logs it and goes on.
    """

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, strict=True)

    mode: Literal["sync", "async", "geo"] = "sync"
    k_steps: int = pydantic.Field(default=16, ge=1)
    max_ahead: int | None = pydantic.Field(default=None, ge=1)
    on_nonfinite: Literal["raise", "skip"] = "raise"

    def __init__(self, **settings: Any) -> None:
        known = list(type(self).model_fields)
        for key in settings.keys() - known:
            nearest = difflib.get_close_matches(key, known, 1)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"the keys are {', '.join(known)}"
            raise ConfigError(f"the strategy has no key {key!r}; {advice}")
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"{key} is {first['input']!r}: " for key in first["loc"][:1])
            raise ConfigError(f"in the strategy, {where}{first['msg'].removeprefix('Value error, ')}") from None

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.mode == "sync" and self.max_ahead is not None:
            raise ValueError('max_ahead needs mode "async" or "geo"; in "sync" no worker runs ahead')
        if self.mode == "geo" and self.max_ahead is not None and self.max_ahead < self.k_steps:
            raise ValueError(f"max_ahead must be at least k_steps, {self.k_steps}, the steps that one exchange covers")
        return self
