"""`envserver record`: an env under random actions, as an animated GIF."""

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import envserver
from envserver.cli._options import AnyAddress, EnvOptions, Key, read_options
from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_STEPS = 10_000
_MAX_PIXELS = 1 << 30  # Of all frames, which are held until the file is written.


def record(
    env: Annotated[str, typer.Argument(help="Any name that open() takes.")],
    out: Annotated[Path, typer.Argument(help="The GIF to write.", dir_okay=False)],
    steps: Annotated[int, typer.Option(min=1, max=_MAX_STEPS, help="How long to play.")] = 200,
    fps: Annotated[int, typer.Option(min=1, max=50, help="Frames a second.")] = 25,
    seed: Annotated[int, typer.Option(min=0, help="For the env and its actions.")] = 0,
    options: EnvOptions = None,
    address: AnyAddress = None,
    key: Key = None,
) -> None:
    """Record an env under random legal actions, as a GIF."""
    out, shown = Path(os.path.expanduser(out)), text.plain(str(out))
    if out.suffix.lower() != ".gif":
        raise InvalidRequest(f"{shown} must end in .gif")
    if not os.path.isdir(out.parent):
        raise InvalidRequest(f"cannot write {shown}: its directory does not exist")
    with envserver.connect(address, key) as client:
        frames = play(open_for_pictures(client, env, read_options(options)), steps, seed)
    gif = io.BytesIO()
    delay_ms = 10 * round(100 / fps)  # A GIF counts in hundredths of a second.
    frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], duration=delay_ms, loop=0)
    try:
        out.write_bytes(gif.getvalue())
    except OSError as error:
        raise InvalidRequest(f"cannot write {shown}: {error.strerror}") from None
    typer.echo(f"Wrote {shown}: {len(frames)} frames, {text.size(gif.tell())}")


def open_for_pictures(
    client: "envserver.Client", env: str, options: dict[str, Any]
) -> "envserver.Pool":
    """A Python env is told the render mode, unless its function has chosen that one itself."""
    if not env.startswith("gym:"):
        pool = _open(client, env, options)
        if not pool.plan.spec.has_attributes or pool.get_attr("render_mode") == ("rgb_array",):
            return pool
        pool.close()
    return _open(client, env, options | {"render_mode": "rgb_array"})


def _open(client: "envserver.Client", env: str, options: dict[str, Any]) -> "envserver.Pool":
    """Next-step autoreset shows each episode's last position; not every env can do it."""
    try:
        return client.open(env, 1, workers=1, options=options, autoreset="next_step")
    except InvalidRequest:
        return client.open(env, 1, workers=1, options=options)


def play(pool: "envserver.Pool", steps: int, seed: int) -> "list[Image]":
    """The first env's picture after the reset, and after each step."""
    import numpy as np
    from gymnasium.vector.utils import batch_space
    from PIL import Image

    rng, actions = np.random.default_rng(seed), batch_space(pool.action_space, pool.num_envs)
    batch = pool.reset(seed)
    actions.seed(seed)
    height, width, _ = pool.render().shape
    if (steps + 1) * height * width > _MAX_PIXELS:
        most = _MAX_PIXELS // (height * width) - 1
        raise InvalidRequest(f"at {width} x {height} pixels, --steps may be at most {most}")
    frames = []
    while True:
        frames.append(Image.fromarray(pool.render()).quantize(method=Image.Quantize.MAXCOVERAGE))
        if len(frames) > steps:
            return frames
        if batch.mask is None:
            chosen = actions.sample()
        else:
            chosen, _ = envserver.sample_legal(batch.mask, rng=rng, space=pool.action_space)
        batch = pool.step(chosen)
