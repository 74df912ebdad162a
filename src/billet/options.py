"""Options as people and scripts give them, checked and turned into a `Request`."""

import difflib
import os
from collections.abc import Callable, Collection
from fractions import Fraction
from functools import partial
from typing import Any, TypedDict

from billet.machine.spec import FABRICS, GPU_APIS
from billet.model.context import CACHE_TYPES
from billet.model.model import MAX_LAYERS, Model
from billet.model.shards import read_model
from billet.planner.request import Request
from billet.refusals import BadOption
from billet.units import MIB, parse_duration_ns, parse_size

SPEC_TYPES = (
    *("none", "draft-simple", "draft-eagle3", "draft-mtp", "draft-dflash", "draft-dflash2"),
    *("draft-dspark", "draft-lilicorr", "ngram-simple", "ngram-map-k", "ngram-map-k4v"),
    *("ngram-mod", "ngram-cache"),
)


_Count = int | str | None
_Size = int | str | None
_File = Model | str | os.PathLike[str] | None


class Options(TypedDict, total=False):
    """A size is bytes, or text such as "24GB". None is the same as leaving an option out."""

    ctx_size: _Count
    parallel: _Count
    ubatch_size: _Count
    threads: _Count
    cache_type_k: str | None
    cache_type_v: str | None
    cache_ram: _Size  # a bare number is MiB, as in llama-server
    ctx_checkpoints: _Count
    spec_type: str | None
    mmproj: _File
    model_draft: _File
    no_repack: bool | None
    n_cpu_moe: _Count
    cpu_moe: bool | None
    gpu_api: str | None
    device: str | list[str] | tuple[str, ...] | None
    card_budget: _Size | list[int | str] | tuple[int | str, ...]
    host_room: _Size
    arena: _Size
    no_paging: bool | None
    residency: bool | str | None
    depth: _Count
    nodes: _Count
    fabric: str | None
    link_latency: str | None
    local_share: Fraction | float | str | None


def make_request(**options: Any) -> Request:
    """Each option is named like its long flag, and takes the flag's text or a plain value."""
    values = {}
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if name not in _PARSERS:
            near = difflib.get_close_matches(name, _PARSERS, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The options are {', '.join(_PARSERS)}."
            raise BadOption(f"There is no option {name}.", hint, option=name)
        if value is not None:
            try:
                values[name] = _PARSERS[name](value)
            except (ValueError, TypeError, ArithmeticError) as error:
                remedy = f"Correct {flag}; `billet plan --help` describes it."
                raise BadOption(f"{flag}: {error}.", remedy, option=flag) from error
    if values.pop("cpu_moe", False):
        values["n_cpu_moe"] = MAX_LAYERS
    if values.get("spec_type") == "none":
        values.pop("model_draft", None)
    devices = values.pop("device", ())
    values["no_cards"] = devices == ("none",)
    values["devices"] = () if values["no_cards"] else devices
    return Request(**values)


def _count(value: Any, least: int, most: int) -> int:
    text = str(value).strip()
    if not text.removeprefix("-").isdecimal() or not least <= int(text) <= most:
        raise ValueError(f"{value!r} is not a whole number from {least} to {most:,}")
    return int(text)


def _count_or_auto(value: Any, most: int) -> int | None:
    """As in llama-server, -1 leaves the choice open."""
    return None if str(value).strip() == "-1" else _count(value, 1, most)


def _size(value: Any, bare_unit: int = 1) -> int:
    return parse_size(str(int(value) if isinstance(value, float) else value), bare_unit=bare_unit)


def _cache_ram(value: Any) -> int:
    if str(value).strip() == "-1":
        raise ValueError("a plan cannot count a cache with no limit; give its size in MiB")
    return _size(value, MIB) // MIB * MIB


def _budgets(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return tuple(map(_size, value))
    parts = str(value).split(",")
    if len(parts) > 1 and any(part.strip().isdecimal() and part.strip() != "0" for part in parts):
        raise ValueError(f"{value!r} may be one size or several; write 1.5GB, or 20GB,10GB")
    return tuple(map(_size, parts))


def _devices(value: Any) -> tuple[str, ...]:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    names = tuple(str(part).strip() for part in parts)
    distinct = {name.lower() for name in names}
    if not names or "" in distinct or len(distinct) < len(names):
        raise ValueError(f"{value!r} is not a list of different names, such as CUDA0,CUDA1")
    if "none" in distinct and len(names) > 1:
        raise ValueError(f"{value!r} has both none and a name")
    return ("none",) if "none" in distinct else names


def _choice(value: Any, choices: Collection[str]) -> str:
    if str(value).strip().lower() not in choices:
        raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
    return str(value).strip().lower()


def _spec_type(value: Any) -> str:
    """As in llama-server, `none` anywhere in the list turns drafting off."""
    kinds = [_choice(kind, SPEC_TYPES) for kind in str(value).split(",")]
    return "none" if "none" in kinds else ",".join(kinds)


def _switch(value: Any) -> bool:
    return value if isinstance(value, bool) else _choice(value, ("on", "off")) == "on"


def _share(value: Any) -> Fraction:
    text = str(value).strip()
    if len(text) > 32 or not set(text) <= set("0123456789./%"):
        raise ValueError(f"{value!r} is not a share, such as 0.5, 1/3 or 25%")
    share = Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if share > 1:
        raise ValueError(f"{value!r} is more than all of the ids")
    return share


def _gguf(value: Model | str | os.PathLike[str]) -> Model:
    return value if isinstance(value, Model) else read_model(value)


def _projector(value: Model | str | os.PathLike[str]) -> Model:
    if (projector := _gguf(value)).architecture != "clip":
        raise ValueError(f"{projector.paths[0]} is not a projector, such as mmproj-F16.gguf")
    return projector


def _draft(value: Model | str | os.PathLike[str]) -> Model:
    (draft := _gguf(value)).check_language_model()
    return draft


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "ctx_size": partial(_count, least=0, most=2**31 - 1),
    "parallel": partial(_count_or_auto, most=256),
    "ubatch_size": partial(_count, least=1, most=65_536),
    "threads": partial(_count_or_auto, most=512),
    "cache_type_k": partial(_choice, choices=CACHE_TYPES),
    "cache_type_v": partial(_choice, choices=CACHE_TYPES),
    "cache_ram": _cache_ram,
    "ctx_checkpoints": partial(_count, least=0, most=1024),
    "spec_type": _spec_type,
    "mmproj": _projector,
    "model_draft": _draft,
    "no_repack": _switch,
    "n_cpu_moe": partial(_count, least=0, most=MAX_LAYERS),
    "cpu_moe": _switch,
    "gpu_api": partial(_choice, choices=GPU_APIS),
    "device": _devices,
    "card_budget": _budgets,
    "host_room": _size,
    "arena": _size,
    "no_paging": _switch,
    "residency": _switch,
    "depth": partial(_count, least=0, most=2**31 - 1),
    "nodes": partial(_count, least=0, most=2**31 - 1),
    "fabric": partial(_choice, choices=FABRICS),
    "link_latency": lambda value: parse_duration_ns(str(value)),
    "local_share": _share,
}
OPTION_NAMES = tuple(_PARSERS)
