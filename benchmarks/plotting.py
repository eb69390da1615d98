"""What the pictures under docs/images have in common."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from benchmarks.harness import ROOT, short

SHORT_TICKS = FuncFormatter(lambda value, _: short(value))


def new_figure(width: float, height: float) -> Figure:
    """A figure of that many inches, drawn with no display."""
    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def save(figure: Figure, name: str, hardware: str, root: Path = ROOT) -> None:
    """Write docs/images/NAME.png, with the hardware in its caption."""
    figure.supxlabel(hardware, fontsize="small", color="dimgray")
    path = root / "docs" / "images" / f"{name}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Saved {path.relative_to(root)}")
