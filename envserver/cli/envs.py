"""`envserver envs`: the envs that can be opened by name."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import envserver
from envserver.cli._options import EnvOptions, Key, read_options
from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest

if TYPE_CHECKING:
    from envserver._native.library import Library
    from envserver.protocol.spec import Source

_MOST_SUMMARIES = 12  # A longer list has only its ids.
_OTHERS = (
    "gym:ID opens any Gymnasium env, and envpool:ID any of EnvPool's. `envserver envs ID` shows an "
    "env's spaces and options."
)


def envs(
    word: Annotated[
        str, typer.Argument(help="An env's id, to show that env; or a word to search for.")
    ] = "",
    options: EnvOptions = None,
    address: Annotated[
        str | None,
        typer.Option(envvar="ENVSERVER_ADDRESS", help="Use this server's catalog instead."),
    ] = None,
    key: Key = None,
) -> None:
    """List or search the envs that can be opened by name, or show one."""
    from envserver.envs import registry

    names = registry.names()
    if address:
        with envserver.connect(address, key) as client:
            names = client.envs()
    if word in names or ":" in word:
        lines = list(_describe(word, read_options(options), address, key))
    elif options:
        raise InvalidRequest("--option goes with one env's whole id")
    elif not (lines := list(_list(names, word))):
        registry.find(word)  # It may know what to install, or which id to use instead.
        import gymnasium

        if ids := [each for each in gymnasium.registry if _folded(word) in _folded(each)]:
            raise registry.only_in_gymnasium(word, ids)
        raise registry.unknown(word, names)
    else:
        lines += _wrapped("", _OTHERS)
    typer.echo("\n".join(map(text.plain, lines)))


def _list(names: Sequence[str], word: str) -> Iterator[str]:
    """By family, those that have the word in their id, their family's title or their summary."""
    from envserver.envs import registry

    groups = {title: set(members) for title, members in registry.families().items()}
    groups["Added by the operator"] = set(names).difference(*groups.values())
    for title, members in groups.items():
        summaries = {name: _summary(name) for name in names if name in members}
        found = [
            name
            for name, summary in summaries.items()
            if _folded(word) in _folded(f"{name}\n{title}\n{summary}")
        ]
        if not found:
            continue
        yield f"{title} ({len(found)})"
        width = max(map(len, found)) + 2
        if len(found) <= _MOST_SUMMARIES:
            for name in found:
                yield from _wrapped(f"  {name:<{width}}", summaries[name])
        else:
            step = -(-len(found) // max(1, _columns() // width))
            for row in range(step):
                yield "  " + "".join(name.ljust(width) for name in found[row::step]).rstrip()
        yield ""


def _folded(words: str) -> str:
    """So that `ms_pacman` and `space invaders` are found."""
    return words.casefold().replace("_", "").replace(" ", "")


def _describe(
    name: str, options: dict[str, Any], address: str | None, key: str | None
) -> Iterator[str]:
    with envserver.connect(address, key) as client:
        pool = client.open(name, options=options, workers=None if address else 0)
    plan, spec = pool.plan, pool.plan.spec
    facts = {
        "observations": _space(pool.observation_space),
        "actions": _space(pool.action_space) + (", with masks" if spec.has_mask else ""),
        "seats": spec.seats if spec.seats > 1 else None,
        "step limit": plan.max_episode_steps,
        "info": ", ".join(field.name for field in spec.info),
        "values": ", ".join(spec.values),
    }
    yield from _wrapped(f"{name}  ", _summary(name))
    for label, fact in facts.items():
        if fact:
            yield from _wrapped(f"  {label:<14}", str(fact))
    if built_in := _built_in(name):
        source, library = built_in
        settable = [each for each in library.options() if each["name"] not in source.fixed]
        heads = [f"  {each['name']}={_default(each, source)}" for each in settable]
        yield from ["", "Options, with their defaults"] if settable else []
        for head, option in zip(heads, settable, strict=True):
            yield from _wrapped(head.ljust(max(map(len, heads)) + 2), option["help"])


def _built_in(name: str) -> "tuple[Source, Library] | None":
    from envserver._native.library import Library
    from envserver.envs import registry

    source = registry.find(name) if name in registry.names() else None
    return (source, Library(source.target)) if source else None


def _summary(name: str) -> str:
    built_in = _built_in(name)
    return built_in[1].summary if built_in else ""


def _default(option: dict[str, Any], source: "Source") -> str:
    own = {"string": option["text"], "arrays": ()}.get(option["kind"], option["number"])
    default = source.defaults.get(option["name"], own)
    return f"{default:.12g}" if isinstance(default, float) else repr(default)


def _space(space: Any) -> str:
    return textwrap.shorten(str(space), 400)


def _wrapped(head: str, words: str) -> list[str]:
    lines = textwrap.wrap(words, max(30, _columns() - len(head))) or [""]
    return [(head + lines[0]).rstrip(), *(" " * len(head) + line for line in lines[1:])]


def _columns() -> int:
    return min(shutil.get_terminal_size((100, 24)).columns, 120)
