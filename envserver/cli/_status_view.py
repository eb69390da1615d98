"""A server's status as tables. Whatever users chose, such as a label, is shown as plain text."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from envserver.protocol import text
from envserver.protocol.errors import ServerUnavailable

Row = dict[str, Any]


def watch(get_status: Callable[[], Row], interval: float, count: int | None) -> None:
    """Redraw the tables in place on a terminal, and print them anew anywhere else."""
    console = Console()
    with Live(console=console, auto_refresh=False) as live:
        for update in itertools.islice(itertools.count(), count):
            time.sleep(interval if update else 0)
            try:
                shown = view(get_status(), with_workers=True)
            except ServerUnavailable as error:  # It may be restarting.
                shown = _alarm(str(error))
            if console.is_terminal:
                live.update(shown, refresh=True)
            else:
                console.print(shown, "")


def view(status: Row, with_workers: bool = False) -> RenderableType:
    pools, replays = status["pools"], status["replays"]
    memory = f"{text.size(status['memory_used'])} of {text.size(status['memory_budget'])}"
    parts: list[RenderableType] = [
        Text(f"envserver {status['version']}   cores: {status['cores']}   memory: {memory}"),
        _table(list(map(_pool, pools)), words=3) if pools else Text("No pools are open."),
    ]
    for pool in pools:
        if failure := pool["failure"]:
            parts.append(_alarm(f"pool {_placed(pool, 'id')} failed: {failure.splitlines()[0]}"))
    if sound := [_replay(replay) for replay in replays if not replay["failure"]]:
        parts += [Text(), _table(sound, words=2)]
    parts += [_alarm(replay["failure"]) for replay in replays if replay["failure"]]
    workers = [_worker(pool, worker) for pool in pools for worker in pool["workers"]]
    if with_workers and workers:
        parts += [Text(), _table(workers, words=2)]
    return Group(*parts)


def _table(rows: list[Row], words: int) -> Table:
    """So many columns of words, then columns of figures."""
    table, titles = Table(box=None, pad_edge=False, padding=(0, 0, 0, 2)), list(rows[0])
    for title in titles[:words]:
        table.add_column(title, overflow="fold")
    for title in titles[words:]:
        table.add_column(title, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(text.plain(str(cell))) for cell in row.values()))
    return table


def _pool(pool: Row) -> Row:
    return {
        "id": _placed(pool, "id"),
        "label": pool["label"] or pool["trainer"],
        "env": pool["env"],
        "envs": f"{pool['num_envs']:,}",
        "steps/s": _short(pool["steps_per_second"]),
        "return": "-" if pool["mean_return"] is None else f"{pool['mean_return']:.4g}",
        "workers": len(pool["workers"]),
        "CPU": f"{sum(worker['cpu'] for worker in pool['workers']):.0%}",
        "memory": text.size(pool["memory_bytes"]),
    }


def _replay(replay: Row) -> Row:
    return {
        "replay": _placed(replay, "name"),
        "fed by": ", ".join(map(str, replay["pools"])) or "-",
        "rows": _short(replay["size"]),
        **{count: _short(replay[count]) for count in ("capacity", "added", "sampled")},
        "shm": text.size(replay["shared_bytes"]),
    }


def _worker(pool: Row, worker: Row) -> Row:
    return {
        "pool": _placed(pool, "id"),
        "worker's envs": worker["envs"],
        "pid": worker["pid"],
        "CPU": f"{worker['cpu']:.0%}" if worker["alive"] else "dead",
        "memory": text.size(worker["memory_bytes"]),
    }


def _alarm(words: str) -> Text:
    return Text(text.plain(words), style="red")


def _placed(row: Row, key: str) -> str:
    """Each of several servers has ids and names of its own."""
    return f"{row[key]} on {row['server']}" if row["server"] else str(row[key])


def _short(rate: float) -> str:
    return f"{rate / 1e6:.1f}M" if rate >= 1e6 else f"{rate:,.0f}"
