"""Draw docs/images/headline.png from the last whole run of `python -m benchmarks.core`."""

from benchmarks import plotting
from benchmarks.harness import load, short

HEADLINE = "CartPole, 8,192 envs, double-buffered"
_CONTENDERS = ("envserver", "PufferLib", "Gymnasium NumPy", "EnvPool")


def main() -> None:
    """One bar for each contender, in its best mode."""
    try:
        results = load("core")
    except FileNotFoundError:
        raise SystemExit("no results yet: run `python -m benchmarks.core` first") from None
    rates = {mode: figure["value"] for mode, figure in results["sections"][HEADLINE].items()}
    best = [
        max((mode for mode in rates if mode.startswith(name)), key=rates.__getitem__)
        for name in _CONTENDERS
    ]
    figure = plotting.new_figure(8, 3.2)
    axes = figure.subplots()
    bars = axes.barh(
        [mode.replace(", ", "\n", 1) for mode in best],
        [rates[mode] for mode in best],
        color=["tab:blue"] + ["darkgray"] * (len(best) - 1),
    )
    axes.bar_label(bars, [short(rates[mode]) for mode in best], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.xaxis.set_major_formatter(plotting.SHORT_TICKS)
    axes.set_title("CartPole steps a second from Python, each peer at its best", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    plotting.save(figure, "headline", results["hardware"])


if __name__ == "__main__":
    main()
