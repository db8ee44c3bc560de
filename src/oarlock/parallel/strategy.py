"""How workers share the training."""

import difflib
from typing import Any, Literal, Self

import pydantic

from oarlock.errors import ConfigError

# The settings under which each worker takes steps of its own.
_LOCAL_STEPS = ('mode "async"', 'mode "geo"', "local_sgd")
_CONFLICTS = [
    ("sharding", _LOCAL_STEPS, "there, each worker needs a whole optimizer of its own"),
    ("compression", _LOCAL_STEPS, "there, workers exchange no gradients to compress"),
    ("local_sgd", _LOCAL_STEPS[:2], 'those modes already let workers step apart; set k_steps with "geo"'),
    ("sharding 3", ["gradient_merge"], "merging without communication would hold whole gradients; use sharding 1"),
    ("sharding 3", ["compression"], "it has no all-reduce of gradients to compress; use sharding 1"),
    ("sharding 3", ['amp "fp16"'], 'loss scaling needs whole parameters; use amp "bf16"'),
]


class DistributedStrategy(pydantic.BaseModel):
    """How workers share the training. The job file's `[strategy]` takes the same keys.

    Attributes:
        mode: "sync" computes what one process computes. In "async" workers step by themselves.
            In "geo" workers also train copies of their rows, and exchange differences every `k_steps`.
            The last two need servers.
        k_steps: In "geo", the steps between exchanges.
        max_ahead: In "async" and "geo", how many steps a worker may run ahead of the slowest. Left out, it
            is 4 in "async", where a worker that takes no step for 3 s is then not waited for, and unlimited in "geo".
        on_nonfinite: What a step does when a gradient holds NaN or infinity. It never updates anything;
            "raise" stops with a `NonFiniteError`, and "skip" logs it and goes on.
        amp: "bf16" (or True) or "fp16": run the model's forward under autocast. "fp16" scales the loss.
        recompute: Modules whose activations are recomputed in backward, by name. `*` stands for one level.
        gradient_merge: How many batches make one update. Workers communicate once for them all.
        sharding: 1 splits the optimizer's state between workers, and 3 the parameters and gradients too.
        sharding_units: With sharding 3, the modules that are gathered one at a time, named as for `recompute`.
            Every worker must call each of them alike. By default the whole model is gathered at once.
        compression: "fp16" (or True): exchange dense gradients in 16 bits.
        local_sgd: Step without communicating, and average the parameters every so many steps.
        clip_norm: Scale an update down so that the norm of all its gradients, dense and sparse, is at most this.

    Examples:
        >>> strategy = fleet.DistributedStrategy(amp="bf16", gradient_merge=4, clip_norm=1.0)
        >>> fleet.init(strategy)
        >>> fleet.DistributedStrategy(mode="async", max_ahead=8).mode  # for a job with servers
        'async'
    """

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, strict=True)

    mode: Literal["sync", "async", "geo"] = "sync"
    k_steps: int = pydantic.Field(default=16, ge=1)
    max_ahead: int | None = pydantic.Field(default=None, ge=1)
    on_nonfinite: Literal["raise", "skip"] = "raise"
    amp: Literal["bf16", "fp16"] | None = None
    recompute: list[str] = []
    gradient_merge: int = pydantic.Field(default=1, ge=1)
    sharding: Literal[0, 1, 3] = 0
    sharding_units: list[str] = []
    compression: Literal["fp16"] | None = None
    local_sgd: int | None = pydantic.Field(default=None, ge=1)
    clip_norm: float | None = pydantic.Field(default=None, gt=0, allow_inf_nan=False)

    def __init__(self, **settings: Any) -> None:
        known = list(type(self).model_fields)
        if unknown := [key for key in settings if key not in known]:
            key = unknown[0]
            nearest = difflib.get_close_matches(key, known, 1)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"the keys are {', '.join(known)}"
            raise ConfigError(f"the strategy has no key {key!r}; {advice}")
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where = f"{first['loc'][0]} is {first['input']!r}: " if first["loc"] else ""
            raise ConfigError(f"in the strategy, {where}{first['msg'].removeprefix('Value error, ')}") from None

    @pydantic.field_validator("amp", "compression", mode="before")
    @classmethod
    def _from_switch(cls, value: object, field: pydantic.ValidationInfo) -> object:
        if value is True:
            return "bf16" if field.field_name == "amp" else "fp16"
        return None if value is False else value

    @pydantic.field_validator("recompute", "sharding_units", mode="before")
    @classmethod
    def _from_names(cls, value: object) -> object:
        if isinstance(value, str):
            return [value]
        return list(value) if isinstance(value, tuple) else value

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.mode == "sync" and self.max_ahead is not None:
            raise ValueError('max_ahead needs mode "async" or "geo"; in "sync" no worker runs ahead')
        if self.mode == "geo" and self.max_ahead is not None and self.max_ahead < self.k_steps:
            raise ValueError(f"max_ahead must be at least k_steps, {self.k_steps}, the steps that one exchange covers")
        if self.sharding_units and self.sharding != 3:
            raise ValueError("sharding_units needs sharding = 3")
        is_on = {
            "sharding": self.sharding != 0,
            "compression": self.compression is not None,
            "local_sgd": self.local_sgd is not None,
            f'mode "{self.mode}"': True,
            "sharding 3": self.sharding == 3,
            'amp "fp16"': self.amp == "fp16",
            "gradient_merge": self.gradient_merge > 1,
        }
        for first, others, reason in _CONFLICTS:
            if is_on[first] and (clash := [other for other in others if is_on.get(other)]):
                raise ValueError(f"{first} cannot be used with {clash[0]}: {reason}")
        return self
