"""What a running server takes of its room."""

from collections.abc import Callable

import psutil

from billet.engine.backend import mapped_tensors
from billet.engine.claims import private_bytes
from billet.planner.placement import Placement

_TAKEN_AT_LOAD = (
    *("weights", "experts", "mtp_experts", "row_tables", "projector", "draft"),
    *("cache", "runtime", "card_share"),
)


def room_meter(placement: Placement, server_pid: int, arena_bytes: int) -> Callable[[], int]:
    """A reading of billet and its server, which has just loaded and has `arena_bytes` filled.

    Weights that are read in place and a card's share are in no process's own memory. Which
    weights the engine has copied instead depends on the processor, so the first reading bounds it.
    """
    processes, terms = (psutil.Process(), psutil.Process(server_pid)), placement.host.terms
    mapped = sum(tensor.nbytes for tensor in mapped_tensors(placement)) + terms["card_share"]
    loaded = sum(terms.get(name, 0) for name in _TAKEN_AT_LOAD) + arena_bytes
    outside = max(0, min(mapped, loaded - private_bytes(processes)))
    return lambda: outside + private_bytes(processes)
