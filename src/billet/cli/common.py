"""What the commands share: --json, refusals, signals, and the options of a plan."""

import json
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.shell_completion import CompletionItem

from billet.documents import SCHEMA
from billet.machine.spec import GPU_APIS
from billet.refusals import Refusal

if TYPE_CHECKING:
    from rich.console import RenderableType

Command = TypeVar("Command", bound=Callable[..., Any])

KEY_VARIABLE = "LLAMA_API_KEY"

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON alone on stdout.")

# Flags, what their value is (None for a switch), and help. Values are checked in options.py.
_MODEL_OPTIONS = (
    ("-m --model", "PATH", "A GGUF file, or any shard of one."),
    ("-hf --hf --hf-repo", "REPO[:QUANT]", "A model on the Hugging Face Hub."),
    ("-mm --mmproj", "PATH", "A multimodal projector. [default: the repository's, with --hf]"),
    ("-md --model-draft", "PATH", "A draft model."),
)
_GPU_API_OPTION = (
    "--gpu-api",
    "|".join(GPU_APIS),
    "The engine to build and use. [default: the card's own toolkit, else vulkan]",
)
_PLAN_OPTIONS = (
    (
        "--machine",
        "PRESET|FILE",
        "Plan for another machine: a preset, such as dgx-spark, or a file.",
    ),
    ("--host-room", "SIZE", "All the host memory that the server may use. [default: available]"),
    (
        "--card-budget",
        "SIZE[,SIZE]",
        "The most that each card may hold; 0 leaves it out. [default: its free memory]",
    ),
    ("--arena", "SIZE", "Host memory for paged experts. [default: all that is left]"),
    ("--no-paging", None, "Refuse rather than read experts from the drive."),
    ("--residency", "on|off", "Move hot experts onto the card while serving. [default: on]"),
    ("--depth", "TOKENS", "Predict the speed at this depth of context. [default: 0]"),
    ("--nodes", "N", "Plan over N such machines."),
    ("--fabric", "pair|ring|switch", "How the nodes are joined."),
    ("--link-latency", "TIME", "The round trip between nodes, such as 25us."),
    ("--local-share", "FRACTION", "Pin this node's share of the expert ids."),
    ("-c --ctx-size", "N", "Context over all slots; 0 is the trained context."),
    ("-np --parallel", "N", "Slots. [default: 2, or 1 with -c]"),
    ("-ub --ubatch-size", "N", "Micro-batch."),
    ("-t --threads", "N", "CPU threads."),
    ("-ctk --cache-type-k", "TYPE", "The cache's type for keys. [default: f16]"),
    ("-ctv --cache-type-v", "TYPE", "The cache's type for values. [default: f16]"),
    ("-cram --cache-ram", "MIB", "The prompt cache; 0 turns it off."),
    ("-ctxcp --ctx-checkpoints", "N", "Checkpoints for each slot. [default: 4]"),
    ("--no-mmproj", None, "Use no projector."),
    ("--spec-type", "TYPE", "How to draft; none turns it off. [default: MTP, where faster]"),
    ("-nr --no-repack", None, "Do not repack weights for the CPU."),
    ("-ncmoe --n-cpu-moe", "N", "Pin the experts of the first N layers off the card."),
    ("-cmoe --cpu-moe", None, "Pin all experts off the card."),
    (
        "-dev --device",
        "NAME[,NAME]",
        "The cards to use, such as CUDA0 or Vulkan1, or none. `billet machine` names them.",
    ),
    _GPU_API_OPTION,
)


class PlanningCommand(click.Command):
    """Names a flag of llama-server's whole. click alone would read -ts as -t with the value s."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.params if isinstance(each, click.Option)]
        takes_value = {flag: not option.is_flag for option in options for flag in option.opts}
        words = iter(args)
        while (word := next(words, "--")) != "--" and not ctx.resilient_parsing:
            if takes_value.get(word):
                next(words, None)
            elif word not in takes_value and re.fullmatch("-[a-z]{2,}", word):
                message = (
                    f"No such option: {word}. billet places the weights itself, and "
                    "`billet serve` passes llama-server's other flags on after --."
                )
                raise click.UsageError(message, ctx)
        return super().parse_args(ctx, args)


def model_options(command: Command) -> Command:
    return _with_options(command, _MODEL_OPTIONS)


def plan_options(command: Command) -> Command:
    return _with_options(command, _PLAN_OPTIONS)


def gpu_api_option(command: Command) -> Command:
    return _with_options(command, [_GPU_API_OPTION])


def machine_option(command: Command) -> Command:
    text = "Take the engine that `billet serve` would with this machine's cards."
    return _with_options(command, [("--machine", "PRESET|FILE", text)])


def _with_options(command: Command, options: Sequence[tuple[str, str | None, str]]) -> Command:
    for flags, value, text in reversed(options):
        command = click.option(
            *flags.split(),
            metavar=value,
            is_flag=value is None,
            help=text,
            shell_complete=_COMPLETIONS.get(value),
        )(command)
    return command


def complete_path(_context: object, _parameter: object, start: str) -> list[CompletionItem]:
    return [CompletionItem(start, type="file")]


def _complete_machine(_context: object, _parameter: object, start: str) -> list[CompletionItem]:
    from billet.machine.files import PRESETS

    presets = [CompletionItem(name) for name in PRESETS if name.startswith(start)]
    return presets or complete_path(_context, _parameter, start)


_COMPLETIONS: dict[str | None, Callable[..., list[CompletionItem]]] = {
    "PATH": complete_path,
    "PRESET|FILE": _complete_machine,
    _GPU_API_OPTION[1]: click.Choice(GPU_APIS).shell_complete,
}


def emit(document: dict[str, Any], *, indent: int | None = None) -> None:
    click.echo(json.dumps(document, indent=indent))


def show(renderable: "RenderableType") -> None:
    from rich.console import Console

    from billet.report.text import Tidy

    Console().print(Tidy(renderable))


@contextmanager
def reporting(as_json: bool, **envelope: str) -> Iterator[None]:
    """Turn a refusal into its message and status, and a signal into an orderly end."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            signal.signal(number, _interrupt)
    try:
        yield
    except Refusal as refusal:
        from billet.terminal import say

        say(f"{refusal.name}: {refusal.message}")
        say(refusal.remedy)
        if as_json:
            emit({**envelope, "schema": SCHEMA, "error": refusal.to_json()})
        sys.exit(refusal.status)
    except KeyboardInterrupt as interrupt:
        sys.exit(128 + (interrupt.args[0] if interrupt.args else signal.SIGINT))


def _interrupt(number: int, _frame: object) -> None:
    raise KeyboardInterrupt(number)
