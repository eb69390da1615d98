"""Saved results -> the docs' tables and charts: `python -m benchmarks.publish`.

The rows in build/benchmarks/NAME.json go between <!-- NAME --> and <!-- /NAME --> in
docs/performance.md. A table with no saved result stays as it is, so one from other hardware lasts.
The README's headline is rewritten when there are results for both Atari and MuJoCo, from one
processor, and its sentence on PufferLib when there are results for that.
"""

import json
import re
from pathlib import Path

from benchmarks import chart, plotting
from benchmarks.chart import Saved
from benchmarks.harness import RESULTS, ROOT, short, times

_HEADLINE = ("atari", "mujoco_tasks")


def cell(figure: Saved) -> str:
    """The median and its range. Steps a second, the usual unit, goes without saying."""
    samples, unit = figure["samples"], figure["unit"]
    value = figure["value"]
    if unit == "us" and value >= 1000:
        value, samples, unit = value / 1000, [each / 1000 for each in samples], "ms"
    parts = [short(value), "" if unit == "steps/s" else unit]
    if len(samples) > 1:
        parts.append(f"({short(min(samples))}-{short(max(samples))})")
    return " ".join(filter(None, parts))


def table(results: Saved) -> str:
    """As Markdown, under its command and hardware. A ratio is in bold where the peer wins."""
    head = ["Case", "envserver", "Against", "Ratio"]
    columns = len(head) if any(row["theirs"] for row in results["rows"]) else 2
    lines = [head]
    for row in results["rows"]:
        theirs = ratio = ""
        if row["theirs"]:
            theirs, ratio = f"{row['peer']}, {cell(row['theirs'])}", times(row["ratio"])
            ratio = f"**{ratio}**" if row["ratio"] < 1 else ratio
        lines.append([row["case"], cell(row["ours"]), theirs, ratio])
    top, *rows = (f"| {' | '.join(line[:columns])} |" for line in lines)
    caption = f"`{results['command']}`, on {_processor(results)}:\n"
    return "\n".join([caption, top, "|---" * columns + "|", *rows])


def headline(families: list[list[Saved]], processor: str) -> str:
    """Each family's mean, its worst member, and the chart."""
    lines = [f"Through `make_vec` with 64 envs, on the same {processor}, as geometric means:\n"]
    for mean, *members in families:
        worst = min(members, key=lambda row: row["ratio"])
        lines.append(
            f"- **{mean['headline']}: {times(mean['ratio'])}** {mean['peer']}, at "
            f"{cell(mean['ours'])} steps a second. The lowest measured is {worst['headline']}, at "
            f"{times(worst['ratio'])}."
        )
    lines.append(
        "\nA peer runs in the faster of its synchronous and asynchronous modes. Only the envs are "
        "timed, so training gains less."
    )
    return "\n".join([*lines, "\n![Speed against the best peer](docs/images/headline.png)"])


def hosted_pufferlib(results: Saved) -> str:
    """A sentence with the ratio for each count of cores."""
    rows = [row for row in results["rows"] if row["headline"]]
    ratios = " and ".join(f"{times(row['ratio'])} on {row['headline']}" for row in rows)
    return (
        "Hosted unedited with `copy=False`, PufferLib's breakout runs at "
        f"{ratios}, against PufferLib on the same cores."
    )


def _processor(results: Saved) -> str:
    """With its vector instructions, on which the ratios depend."""
    name, *rest = results["hardware"].split(", ")
    return " with ".join([name, *(part for part in rest if part.startswith("AVX"))])


def rewrite(page: Path, parts: dict[str, str]) -> list[str]:
    """Put each part between its markers, and return the names of those that the page has."""
    text = page.read_text("utf-8")
    names = [name for name in re.findall(r"<!-- (\S+) -->", text) if name in parts]
    for name in names:
        before, _, after = re.split(f"<!-- /?{name} -->", text)
        text = f"{before}<!-- {name} -->\n{parts[name]}\n<!-- /{name} -->{after}"
    page.write_text(text, "utf-8")
    return names


def publish(folder: Path, root: Path) -> None:
    """From the results in `folder` to the checkout at `root`."""
    saved = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    saved = {name: results for name, results in saved.items() if results.get("rows")}
    if not saved:
        raise SystemExit(f"there are no results in {folder}; run a benchmark first")
    tables = {name: table(results) for name, results in saved.items()}
    written = rewrite(root / "docs" / "performance.md", tables)
    for name, results in saved.items():
        print(f"{name}: {'rewritten' if name in written else 'docs/performance.md has no marker'}")
        for row in results["rows"]:
            if name in written and row["theirs"] and row["ratio"] < 1:
                print(f"  {row['peer']} is ahead, so the page should say why: {row['case']}")
    if "scaling" in saved:
        results = saved["scaling"]
        plotting.save(chart.scaling(results), "scaling", results["hardware"], root)
    if "pufferlib_hosted" in saved:
        rewrite(root / "README.md", {"pufferlib": hosted_pufferlib(saved["pufferlib_hosted"])})
    if saved.keys() >= set(_HEADLINE):
        if len({_processor(saved[name]) for name in _HEADLINE}) > 1:
            raise SystemExit("Atari and MuJoCo ran on different processors; run both on one")
        families = [[row for row in saved[name]["rows"] if row["headline"]] for name in _HEADLINE]
        results = saved[_HEADLINE[0]]
        rewrite(root / "README.md", {"headline": headline(families, _processor(results))})
        plotting.save(chart.headline(families), "headline", results["hardware"], root)


if __name__ == "__main__":
    publish(RESULTS, ROOT)
