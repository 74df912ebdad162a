"""Shrink the arena when other programs take memory, and grow it back when they return it."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from billet.engine.backend import mapped_tensors
from billet.engine.counters import Counters, read_counters, withhold
from billet.machine.probe import available_bytes
from billet.planner.placement import Placement
from billet.planner.setting import DRIFT
from billet.units import GB, format_size

Warn = Callable[[str, str], None]  # a warning's name and its message

_STEP = DRIFT // 2  # what is left free at the least, and what a shrink gives beyond the need
_CALM_SECONDS = 5
_SETTLE_SECONDS = 1
_FASTEST_TAKER = 8 * GB  # a second
_LEAST_PAUSE, _MOST_PAUSE = 0.02, 0.25


@dataclass
class Governor:
    """Decides how much of the arena to withhold, from readings of the memory that is spare."""

    most_bytes: int
    withheld_bytes: int = 0
    calm_since: float = math.inf
    least_spare: float = math.inf  # since then

    def update(self, spare_bytes: int, now: float) -> None:
        """`spare_bytes` would be left, beyond the least, if the arena were as full as it may be."""
        if spare_bytes - _STEP // 2 < min(self.withheld_bytes, _STEP) or not self.withheld_bytes:
            self.calm_since, self.least_spare = math.inf, math.inf
            if spare_bytes < 0:
                self.withheld_bytes = min(
                    self.most_bytes, self.withheld_bytes - spare_bytes + _STEP
                )
            return
        self.calm_since = min(self.calm_since, now)
        self.least_spare = min(self.least_spare, spare_bytes)
        if now - self.calm_since >= _CALM_SECONDS:
            self.withheld_bytes = max(0, self.withheld_bytes - int(self.least_spare) + _STEP // 2)
            self.calm_since, self.least_spare = math.inf, math.inf


def shrunk_bytes(placement: Placement, counters: Counters) -> int:
    """What the backend has given back, which may be less than it was asked for."""
    pools = placement.host.pools or ()
    planned, slots = sum(pool.nbytes for pool in pools), sum(pool.slots for pool in pools)
    return planned * (slots - counters.arena_slots) // max(1, slots)


def govern(
    placement: Placement,
    path: Path | None,
    warn: Warn,
    stop: threading.Event,
    read_available: Callable[[], int] = available_bytes,
) -> None:
    """Keep the arena whose counters are at `path` inside the machine's memory, until `stop`."""
    pools = placement.host.pools or ()
    planned, slots = sum(pool.nbytes for pool in pools), sum(pool.slots for pool in pools)
    # The kernel counts the weights that the engine reads in place as available.
    least = sum(tensor.nbytes for tensor in mapped_tensors(placement)) + _STEP
    governor, told_slots, changed_at, pause = Governor(planned), slots, 0.0, 0.0
    told_stuck = False
    while path and not stop.wait(pause) and (counters := read_counters(path)):
        available, now = read_available(), time.monotonic()
        unfilled = planned - governor.withheld_bytes - counters.arena_bytes
        governor.update(available - least - unfilled, now)
        if governor.withheld_bytes != counters.withheld_bytes:
            withhold(path, governor.withheld_bytes)
            changed_at = now
        if counters.arena_slots != told_slots and now - changed_at >= _SETTLE_SECONDS:
            left = planned - shrunk_bytes(placement, counters)
            size = f"{format_size(left)} of {format_size(planned)}"
            if counters.arena_slots < told_slots:
                warn("ArenaShrunk", f"Memory is short, so the arena has shrunk to {size}.")
            else:
                warn("ArenaGrown", f"Memory is free again, so the arena has grown to {size}.")
            told_slots = counters.arena_slots
        settled = counters.withheld_bytes and now - changed_at >= _SETTLE_SECONDS
        at_least = governor.withheld_bytes == planned and available < least
        stuck = bool(settled) and (at_least or counters.arena_slots == slots)
        if stuck and not told_stuck:
            warn("MemoryShort", "Memory is short, and this arena cannot shrink. Close something.")
        told_stuck = stuck or (told_stuck and bool(counters.withheld_bytes))
        pause = min(max((available - least) / _FASTEST_TAKER, _LEAST_PAUSE), _MOST_PAUSE)
