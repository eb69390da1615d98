"""A server's status as tables. Whatever users chose, such as a label, is shown as plain text."""

from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from envserver.protocol import text


def view(status: dict[str, Any], with_workers: bool = False) -> RenderableType:
    memory = f"{text.size(status['memory_used'])} of {text.size(status['memory_budget'])}"
    parts: list[RenderableType] = [
        Text(f"envserver {status['version']}   cores: {status['cores']}   memory: {memory}"),
        _pools(status["pools"]) if status["pools"] else Text("No pools are open."),
    ]
    for pool in status["pools"]:
        if pool["failure"]:
            first_line = pool["failure"].splitlines()[0]
            story = f"pool {_placed(pool, 'id')} failed: {first_line}"
            parts.append(Text(text.plain(story), style="red"))
    if sound := [replay for replay in status["replays"] if not replay["failure"]]:
        parts += [Text(), _replays(sound)]
    for replay in status["replays"]:
        if replay["failure"]:
            parts.append(Text(text.plain(replay["failure"]), style="red"))
    if with_workers and status["pools"]:
        parts += [Text(), _workers(status["pools"])]
    return Group(*parts)


def table(words: list[str], figures: list[str], rows: list[list[object]]) -> Table:
    """Columns of words, then columns of figures."""
    made = Table(box=None, pad_edge=False, padding=(0, 0, 0, 2))
    for title in words:
        made.add_column(title, overflow="fold")
    for title in figures:
        made.add_column(title, justify="right", no_wrap=True)
    for row in rows:
        made.add_row(*(Text(text.plain(str(cell))) for cell in row))
    return made


def _pools(pools: list[dict[str, Any]]) -> Table:
    rows: list[list[object]] = [
        [
            _placed(pool, "id"),
            pool["label"] or pool["trainer"],
            pool["env"],
            f"{pool['num_envs']:,}",
            _short(pool["steps_per_second"]),
            "-" if pool["mean_return"] is None else f"{pool['mean_return']:.4g}",
            len(pool["workers"]),
            f"{sum(worker['cpu'] for worker in pool['workers']):.0%}",
            text.size(pool["memory_bytes"]),
        ]
        for pool in pools
    ]
    return table(
        ["id", "label", "env"], ["envs", "steps/s", "return", "workers", "CPU", "memory"], rows
    )


def _replays(replays: list[dict[str, Any]]) -> Table:
    rows: list[list[object]] = [
        [
            _placed(replay, "name"),
            ", ".join(map(str, replay["pools"])) or "-",
            *(_short(replay[count]) for count in ("size", "capacity", "added", "sampled")),
            text.size(replay["shared_bytes"]),
        ]
        for replay in replays
    ]
    return table(["replay", "fed by"], ["rows", "capacity", "added", "sampled", "shm"], rows)


def _workers(pools: list[dict[str, Any]]) -> Table:
    rows: list[list[object]] = [
        [
            _placed(pool, "id"),
            worker["envs"],
            worker["pid"],
            f"{worker['cpu']:.0%}" if worker["alive"] else "dead",
            text.size(worker["memory_bytes"]),
        ]
        for pool in pools
        for worker in pool["workers"]
    ]
    return table(["pool", "worker's envs"], ["pid", "CPU", "memory"], rows)


def _placed(row: dict[str, Any], key: str) -> str:
    """Each of several servers has ids and names of its own."""
    return f"{row[key]} on {row['server']}" if row["server"] else str(row[key])


def _short(rate: float) -> str:
    return f"{rate / 1e6:.1f}M" if rate >= 1e6 else f"{rate:,.0f}"
