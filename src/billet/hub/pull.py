"""From `REPO[:QUANT]` to a GGUF on this machine."""

from pathlib import Path

from billet.hub.choice import Conversion, choose, choose_projector
from billet.hub.convert import convert
from billet.hub.download import download
from billet.hub.partials import remove_dead_partials
from billet.hub.revision import Revision, with_revision
from billet.hub.spec import Spec


def pull(spec: str, *, projector: bool = True) -> Path:
    """The path of the model's first shard, downloaded or converted first if need be."""
    wanted = Spec.parse(spec)
    return with_revision(wanted.repo, lambda revision: _pull(revision, wanted.quant, projector))


def _pull(revision: Revision, quant: str | None, projector: bool) -> Path:
    choice = choose(revision, quant)
    if revision.online:
        remove_dead_partials(revision)  # first, as they may fill the disk
    if isinstance(choice, Conversion):
        return convert(revision, choice)
    download(revision, (*choice, *(choose_projector(revision, choice[0]) if projector else ())))
    return revision.path(choice[0])
