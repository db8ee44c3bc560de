"""The parameter groups of a distributed optimizer, and those of the optimizer that it wraps."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from oarlock.nn import stepping
from oarlock.nn.handle import dense_only
from oarlock.parallel.exchange import sharding
from oarlock.parallel.replica import Replica
from oarlock.runtime import comm

Group = dict[str, Any]
_ABSENT = object()


class Groups:
    """The wrapper has groups of its own, so that we can tell through which optimizer a setting was changed.

    In the wrapped optimizer a table shares a group with dense parameters, and follows that group's rate. In
    the wrapper it has its own group and rate.

    Attributes:
        given: The user's optimizer.
        optimizer: The one that steps the dense parameters. It is `given`, except with sharding 1.
        dense: The wrapper's groups of dense parameters.
        tables: The wrapper's group for each table.
        held: By a table's name, the group of the given optimizer that holds it, if one does.
    """

    def __init__(self, given: torch.optim.Optimizer, replica: Replica) -> None:
        self.given = given
        self._table_rates = {name: table._backing.spec.optimizer.lr for name, table in replica.tables.items()}
        self._handles = {id(table.handle): name for name, table in replica.tables.items()}
        self.tables: list[Group] = [
            given.defaults | {"params": [], "table": name, "lr": lr} for name, lr in self._table_rates.items()
        ]
        for group in given.param_groups:
            group["params"] = [replica.replaced.get(parameter, parameter) for parameter in group["params"]]
        for table in replica.tables.values():
            given.state.pop(table.handle, None)  # Adagrad makes its state at once.
        self.optimizer = given
        with self._without_handles():
            if replica.strategy.sharding == 1 and comm.size() > 1 and given.param_groups[0]["params"]:
                self.optimizer = sharding.split_optimizer(given)
        self._copy()
        for index in range(len(given.param_groups)):
            self._follow(index)

    @property
    def state(self) -> Any:
        return getattr(self.optimizer, "optim", self.optimizer).state

    def rates(self) -> list[float]:
        self.reconcile()
        return [_rate(group) for group in self.dense + self.tables]

    def reconcile(self) -> None:
        """Carry each setting that has changed in one optimizer over to the other."""
        for index, (given, own, seen) in enumerate(zip(self.given.param_groups, self._own, self._seen, strict=False)):
            rate = _rate(given)  # Its value, because a rate that is a tensor changes in place.
            through_given = _changes(given, seen)
            changes = _changes(own, seen) | through_given
            if changes:
                for group in (given, own, seen, self.optimizer.param_groups[index]):
                    group.update(changes)
            if rate != self._seen_rates[index] and ("lr" in through_given or not self._scheduled_directly):
                self._follow(index)
            self._seen_rates[index] = _rate(given)

    def add(self, group: Group) -> None:
        self.reconcile()
        self.given.add_param_group(group)
        if self.optimizer is not self.given:
            self.optimizer.add_param_group(group | {"params": dense_only(group["params"])})
        self._copy()

    def state_dict(self) -> dict[str, Any]:
        self.reconcile()
        with self._without_handles():
            state = sharding.optimizer_state(self.optimizer)
        return state | {"table_groups": [dict(group) for group in self.tables]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._without_handles():
            sharding.load_optimizer_state(self.optimizer, state)
        for given, loaded in zip(self.given.param_groups, self.optimizer.param_groups, strict=True):
            given.update(_settings(loaded))
        stored = {group["table"]: group for group in state.get("table_groups", ())}
        for group in self.tables:
            group.update(stored.get(group["table"], {}))
        self._copy()

    @property
    def _scheduled_directly(self) -> bool:
        """Whether a scheduler was given the wrapper, and so sets the tables' rates itself."""
        return any("initial_lr" in group for group in self.tables)

    def _copy(self) -> None:
        """Make the wrapper's dense groups anew from the given optimizer's."""
        groups = self.given.param_groups
        self._own = [group | {"params": dense_only(group["params"])} for group in groups]
        self._seen = [_settings(group) for group in groups]
        self._seen_rates = [_rate(group) for group in groups]
        self.dense = [group for group in self._own if group["params"]]
        self.held = {name: group for group in groups for name in self._tables_in(group)}
        for parameter in (parameter for group in groups for parameter in group["params"]):
            outsider = stepping.layer_of(parameter)
            if outsider is not None and id(parameter) not in self._handles and comm.size() > 1:
                raise stepping.outside_model(outsider.name)

    def _follow(self, index: int) -> None:
        """Set the rates of the tables in one of the given optimizer's groups from that group's rate."""
        given = self.given.param_groups[index]
        names = self._tables_in(given)
        for group in self.tables:
            if group["table"] in names:
                group["lr"] = self._table_rates[group["table"]] * stepping.rate_factor(given, self.given)

    def _tables_in(self, group: Group) -> list[str]:
        return [self._handles[id(parameter)] for parameter in group["params"] if id(parameter) in self._handles]

    @contextlib.contextmanager
    def _without_handles(self) -> Iterator[None]:
        """Stored state numbers the parameters, and counts only the dense ones."""
        whole = [group["params"] for group in self.given.param_groups]
        for group in self.given.param_groups:
            group["params"] = dense_only(group["params"])
        try:
            yield
        finally:
            for group, parameters in zip(self.given.param_groups, whole, strict=True):
                group["params"] = parameters


def _rate(group: Group) -> float:
    return float(group.get("lr") or 0)


def _settings(group: Group) -> Group:
    return {key: value for key, value in group.items() if key != "params"}


def _changes(group: Group, seen: Group) -> Group:
    """The settings that have been assigned since they were `seen`. They may be tensors, so `is` compares them."""
    return {key: value for key, value in group.items() if key != "params" and value is not seen.get(key, _ABSENT)}
