"""The charts of speed, drawn from the results that the benchmarks saved."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from benchmarks import plotting
from benchmarks.harness import short, times

Saved = dict[str, Any]


def headline(families: Sequence[Sequence[Saved]]) -> Figure:
    """A bar for each row's ratio. A family's first row is its mean, which is drawn darker."""
    figure = plotting.new_figure(9, 1.3 + 0.26 * sum(map(len, families)))
    axes, top = figure.subplots(), 0
    for (mean, *members), colour in zip(families, ("tab:blue", "tab:orange"), strict=True):
        rows = [mean, *sorted(members, key=lambda row: -row["ratio"])]
        for place, row in enumerate(rows, top):
            weight = "bold" if row is mean else "normal"
            bars = axes.barh(place, row["ratio"], color=colour, alpha=1 if row is mean else 0.45)
            ours, theirs = (short(row[side]["value"]) for side in ("ours", "theirs"))
            rates = f"{ours} against {theirs}" + f" for {row['peer']}" * (row is mean)
            axes.bar_label(bars, [f"{times(row['ratio'])}  ({rates})"], padding=4, weight=weight)
            label = f"{row['headline']}\N{NO-BREAK SPACE}"
            axes.text(0, place, label, ha="right", va="center", weight=weight)
        top += len(rows) + 1
    axes.axvline(1, color="dimgray", linewidth=1, linestyle="--")
    axes.set(yticks=[], ylim=(top - 1.3, -0.7), xlim=(0, 1.8 * axes.dataLim.xmax))
    axes.set_xticks([1], labels=["the best peer"])
    axes.set_title("Steps a second with 64 envs, on the same cores", loc="left")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def scaling(results: Saved) -> Figure:
    """A panel for each kind of sweep: the sections "ENV, by NOUN", of figures "COUNT NOUN"."""
    figure, colours = plotting.new_figure(9, 3.8), {}
    panels = {"workers": "One trainer", "trainers": "All trainers together"}
    for axes, (noun, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=2)
        axes.set(title=title, xlabel=noun, ylabel="times the steps a second of one")
        for section, figures in results["sections"].items():
            if (env := section.removesuffix(f", by {noun}")) != section:
                counts = [int(name.split()[0]) for name in figures]
                rates = [each["value"] for each in figures.values()]
                colour = colours.setdefault(env, f"C{len(colours)}")
                axes.plot(counts, [x / rates[0] for x in rates], "o-", color=colour, label=env)
        axes.plot(counts, counts, "--", color="darkgray", label="in proportion", zorder=1)
        axes.set_xticks(counts, labels=map(str, counts))
        axes.yaxis.set_major_formatter(plotting.SHORT_TICKS)
        axes.grid(axis="y", alpha=0.2)
        axes.spines[["top", "right"]].set_visible(False)
        axes.label_outer()
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside right center", frameon=False)
    return figure
