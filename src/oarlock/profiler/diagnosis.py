"""From every worker's record to a few plain lines."""

import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from oarlock.profiler import calls, job
from oarlock.profiler.phases import (
    ALL,
    ALL_REDUCE,
    BACKWARD,
    CHECKPOINT,
    DATA,
    DENSE,
    FORWARD,
    LOSS,
    OTHER,
    PEERS,
    PULL,
    PUSH,
    STEP,
)
from oarlock.profiler.record import BYTES, COUNT, TOTAL, Tally

_COMPUTE = (FORWARD, LOSS, BACKWARD, DENSE)
# A worker does these by itself, so one that takes longer over them is the cause of a wait and not its victim.
_ALONE = (DATA, *_COMPUTE, OTHER)
# One worker or shard stands out when it takes this many times as long as the others' median,
# and the difference is this part of a step.
_STANDS_OUT = 1.3
_MATTERS = 0.15
_LESS_TABLE_WORK = "narrower rows, fewer ids, or more workers"


class Disk(NamedTuple):
    """The share of lookups that needed no disk, and the seconds a step that the slowest shard waited for it."""

    hit_rate: float
    wait: float


class Profile(NamedTuple):
    """The mean step: each worker's seconds by phase, each shard's by part of a call, and the bytes to and from them."""

    workers: dict[str, dict[str, float]]
    shards: dict[str, dict[str, float]]
    bytes: float
    disk: Disk | None = None


def verdict() -> str:
    """Where a step's time goes, who holds the others up, and what to try. Any one worker may call it."""
    return "\n".join(findings()["verdict"])


def findings() -> dict[str, Any]:
    """The verdict's lines, and each worker's seconds a step by phase."""
    seen = profile(job.current.snapshots())
    return {"verdict": judge(seen, job.current.settings()), "phases": seen.workers}


def profile(snapshots: Mapping[int, dict[str, Any]]) -> Profile:
    workers = {}
    moved = 0.0
    shards: dict[str, dict[str, float]] = {}
    for index, snapshot in sorted(snapshots.items()):
        if not (steps := int(snapshot["phases"].get(STEP, [0])[COUNT])):
            continue
        left_out = snapshot["left_out"]
        if kept := steps - int(left_out["phases"].get(STEP, [0])[COUNT]):
            steps = kept
        else:  # A very short run is judged by the steps that it has.
            left_out = {"phases": {}, "shards": {}}
        workers[f"worker {index}"] = {
            name: _without(snapshot["phases"], left_out["phases"], name) / steps for name in ALL
        }
        for shard, tally in snapshot["shards"].items():
            ignored = left_out["shards"].get(shard, {})
            parts = shards.setdefault(shard, dict.fromkeys(calls.ALL, 0.0))
            for name in calls.ALL:
                parts[name] += _without(tally, ignored, name) / steps
            moved += sum(_without(tally, ignored, name, BYTES) for name in (calls.LOOKUP, calls.UPDATE)) / steps
    shards = dict(sorted(shards.items(), key=lambda item: (len(item[0]), item[0])))
    return Profile(workers, shards, moved, _disk(snapshots))


def _disk(snapshots: Mapping[int, dict[str, Any]]) -> Disk | None:
    """Any one worker's record will do, since every shard tells every worker its whole use of the disk."""
    reported = next(iter(snapshots.values()), {}).get("disk", {}).values()
    uses = [(steps, looked_up, read, waited) for steps, looked_up, read, waited in reported if steps and looked_up]
    if not uses:
        return None
    _, looked_up, read, _ = map(sum, zip(*uses, strict=True))
    return Disk(max(1 - read / looked_up, 0), max(waited / 1e9 / steps for steps, _, _, waited in uses))


def judge(seen: Profile, settings: Mapping[str, Any]) -> list[str]:
    if not seen.workers:
        return ["No training step has been timed."]
    mean = {name: statistics.fmean(times[name] for times in seen.workers.values()) for name in ALL}
    step = sum(mean.values())
    large = sorted((name for name in ALL if mean[name] >= 0.03 * step), key=lambda name: -mean[name])
    shares = ", ".join(f"{name} {mean[name] / step:.0%}" for name in large)
    finding, advice = _late_worker(seen, step, settings) or _largest_cost(seen, mean, settings)
    lines = [f"A step takes {_ms(step)}: {shares}.", finding, f"Try: {advice}."]
    if seen.disk is not None:
        lines.append(
            f"{seen.disk.hit_rate:.1%} of lookups needed no disk, and a step waits {_ms(seen.disk.wait)} for it."
        )
    return lines


def _late_worker(seen: Profile, step: float, settings: Mapping[str, Any]) -> tuple[str, str] | None:
    alone = {worker: sum(times[name] for name in _ALONE) for worker, times in seen.workers.items()}
    late, usual = _slowest(alone)
    if alone[late] < _STANDS_OUT * usual or alone[late] - usual < _MATTERS * step:
        return None
    if alone[late] < sum(seen.workers[late].values()) / 2:  # Even the late worker spends most of a step elsewhere.
        return None
    others = [times for worker, times in seen.workers.items() if worker != late]
    phase = max(_ALONE, key=lambda name: seen.workers[late][name] - statistics.median(t[name] for t in others))
    where = {DATA: "waiting for its reader", OTHER: "the loop's own code"}.get(phase, phase)
    finding = (
        f"{late.capitalize()} holds the others up: its own work takes {_ms(alone[late])} a step against their "
        f"{_ms(usual)}, and most of the difference is {where}."
    )
    cause = {DATA: "disk and its share of the files", OTHER: "loop for work that only it does"}.get(
        phase, "host for other load, fewer cores or fewer threads"
    )
    advice = f"check {late}'s {cause}"
    if _could_use_async(settings):
        advice += ', or use mode "async", where nobody waits for it'
    return finding, advice


def _largest_cost(seen: Profile, mean: dict[str, float], settings: Mapping[str, Any]) -> tuple[str, str]:
    step = sum(mean.values())
    exchanges = {PULL: mean[PULL] + mean[PUSH], ALL_REDUCE: mean[ALL_REDUCE], PEERS: mean[PEERS]}
    costs = {name: mean[name] for name in (DATA, CHECKPOINT, OTHER)}
    costs[FORWARD] = sum(mean[name] for name in _COMPUTE)
    largest = max(costs, key=lambda name: costs[name])
    # Exchanges count together, or a job that mostly communicates could be told that its network is too large.
    exchanging = sum(exchanges.values())
    if exchanging <= costs[largest]:
        return _limit(largest, costs[largest], seen, step, settings)
    ranked = sorted(exchanges, key=lambda name: -exchanges[name])
    finding, advice = _limit(ranked[0], exchanges[ranked[0]], seen, step, settings)
    if exchanges[ranked[0]] <= costs[largest]:  # None of them is the limit by itself.
        names = {PULL: "pull and push"}
        shown = [name for name in ranked if exchanges[name] >= 0.01 * step]
        parts = ", ".join(f"{names.get(name, name)} {exchanges[name] / step:.0%}" for name in shown)
        finding = f"Exchanges are the limit: together they are {exchanging / step:.0%} of a step ({parts})."
    return finding, advice


def _limit(largest: str, seconds: float, seen: Profile, step: float, settings: Mapping[str, Any]) -> tuple[str, str]:
    """The finding and the advice for a phase. `PULL` stands for pull and push, and `FORWARD` for all computing."""
    share = f"{seconds / step:.0%} of a step"
    if largest == PULL:
        return _tables(seen, step, share, settings)
    if largest == FORWARD:
        advice = "more workers or cores, or a smaller network"
        if "amp" not in settings:
            advice += ', or amp = "bf16" on hardware that has it'
        return f"The dense network is the limit: forward, loss, backward and update are {share}.", advice
    return {
        DATA: (
            f"The reader is the limit: waiting for data is {share}.",
            "load the data into memory (InMemoryDataset, or data.shuffle = true), run any pipe_command or "
            "decompression beforehand, or give a distributed_loader num_workers",
        ),
        ALL_REDUCE: (
            f"The links between workers are the limit: the all-reduce of the dense part is {share}.",
            f"a larger batch_size, or {_fewer_exchanges(settings)}; `oarlock doctor` shows which interface is in use",
        ),
        PEERS: (
            f"Workers take turns at being late: waiting for each other is {share}.",
            "give each worker cores of its own, or a larger batch_size, which evens out their steps",
        ),
        CHECKPOINT: (f"Checkpoints are the limit: they are {share}.", "a larger checkpoint_every, or a faster disk"),
        OTHER: (
            f"The loop's own code is the limit: it is {share}.",
            "put profiler.timer around its parts. A loader that is not passed through run.batches counts here",
        ),
    }[largest]


def _tables(seen: Profile, step: float, share: str, settings: Mapping[str, Any]) -> tuple[str, str]:
    waiting = statistics.fmean(times[PULL] + times[PUSH] for times in seen.workers.values())
    if seen.disk is not None and seen.disk.wait >= waiting / 2:
        advice = "a larger `memory` for the table, a faster disk as its `folder`, or rows in 16 bits"
        return f"The disk is the limit: pull and push are {share}.", advice
    if not seen.shards:  # The tables are in this process, or in memory that the workers share.
        return f"The tables are the limit: pull and push are {share}.", _LESS_TABLE_WORK
    busy = {shard: parts[calls.LOOKUP] + parts[calls.UPDATE] for shard, parts in seen.shards.items()}
    link = {shard: parts[calls.NETWORK] / len(seen.workers) for shard, parts in seen.shards.items()}
    slow, usual = _slowest(busy)
    far, usual_link = _slowest(link)
    if link[far] > busy[slow]:
        whom = far if link[far] > 2 * usual_link else "the shards"
        return (
            f"The link to {whom} is the limit: pull and push are {share}, and messages spend {_ms(link[far])} a step "
            f"in transit against {_ms(busy[far])} of work there. They carry {seen.bytes / 1e3:,.0f} kB a step.",
            f"{_or_looser_mode('a larger batch_size', settings)}. A host with no core to spare also looks like this",
        )
    if busy[slow] >= _STANDS_OUT * usual and busy[slow] - usual >= _MATTERS * step:
        return (
            f"{slow.capitalize()} holds the others up: its lookups and updates take {_ms(busy[slow])} a step against "
            f"the others' {_ms(usual)}, and pull and push are {share}.",
            f"check {slow}'s host for other load, swapping or fewer cores",
        )
    return (
        f"{slow.capitalize() if len(busy) == 1 else 'Every shard'} is the limit: pull and push are {share}, "
        f"and lookups and updates take {_ms(busy[slow])} a step there.",
        _or_looser_mode("more --servers", settings) if settings.get("servers") else _LESS_TABLE_WORK,
    )


def _could_use_async(settings: Mapping[str, Any]) -> bool:
    """Whether the job is in "sync", and the strategy would accept "async". `settings` leaves out what is default."""
    return bool(settings.get("servers")) and not settings.keys() & {"mode", "sharding", "compression", "local_sgd"}


def _or_looser_mode(advice: str, settings: Mapping[str, Any]) -> str:
    """`advice`, and the setting that would make workers wait less for servers, if this job can use one."""
    if _could_use_async(settings):
        return f'{advice}, or mode "async", which fetches rows during the step before'
    if settings.get("mode") == "async":
        return f'{advice}, or mode "geo"'
    if settings.get("mode") == "geo":
        return f"{advice}, or a larger k_steps"
    return advice


def _slowest(times: Mapping[str, float]) -> tuple[str, float]:
    """Who takes longest, and the median of the others, or its own time if there are none."""
    slowest = max(times, key=lambda name: times[name])
    return slowest, statistics.median([times[name] for name in times if name != slowest] or [times[slowest]])


def _without(tally: Tally, left_out: Tally, name: str, field: int = TOTAL) -> float:
    return (tally[name][field] if name in tally else 0.0) - (left_out[name][field] if name in left_out else 0.0)


def _fewer_exchanges(settings: Mapping[str, Any]) -> str:
    """Ways to exchange less of the dense part, among those that the strategy would accept."""
    if settings.get("sharding") == 3:
        return "sharding = 1 if the parameters fit"
    if "local_sgd" in settings:
        return "a larger local_sgd"
    merge = "a larger gradient_merge" if "gradient_merge" in settings else "the strategy's gradient_merge"
    if "compression" in settings or "mode" in settings:
        return merge
    return f'{merge}, or compression = "fp16"'


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{1 if seconds < 0.1 else 0}f} ms"
