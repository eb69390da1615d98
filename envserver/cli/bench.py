"""`envserver bench`: how many steps a second a trainer can draw from an env on this machine."""

import json
from typing import Annotated

import typer

import envserver
from envserver.cli._options import AnyAddress, EnvOptions, read_options

_NUM_ENVS = 8192
_NUM_GYM_ENVS = 64
_MAX_SECONDS = 3600
_RATE = "{steps_per_second:>15,.0f} steps/s  "
_OURS = "  envserver " + _RATE + "(num_envs={num_envs}, buffers={buffers}, transport {transport})"
_PEER = "  Gymnasium " + _RATE + "(num_envs={num_envs}, {vector_env})"


def bench(
    env: Annotated[str, typer.Argument(help="Any name that open() takes.")] = "CartPole-v1",
    num_envs: Annotated[
        int | None,
        typer.Option(
            min=1, help="In the pool.", show_default=f"{_NUM_ENVS}; {_NUM_GYM_ENVS} for gym:ID"
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="Worker processes.", show_default="the server's choice"),
    ] = None,
    buffers: Annotated[
        int | None, typer.Option(min=1, help="Groups of envs that step apart.", show_default="2")
    ] = None,
    options: EnvOptions = None,
    address: AnyAddress = None,
    key: Annotated[
        str | None, typer.Option(help="For a tcp:// address.", show_default="$ENVSERVER_KEY")
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to time each contender.")] = 2.0,
    device: Annotated[
        str | None, typer.Option(help="Compare ways of getting batches to a GPU, such as cuda:0.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Time an env under random actions. Gymnasium's own, if it has one, is timed beside it."""
    if not 0 < seconds <= _MAX_SECONDS:
        raise typer.BadParameter(f"give above 0, at most {_MAX_SECONDS}", param_hint="--seconds")
    num_envs = num_envs or (_NUM_GYM_ENVS if env.startswith("gym:") else _NUM_ENVS)
    if device is not None:
        if workers or buffers or options or address or key or as_json:
            message = "it goes with --num-envs and --seconds only"
            raise typer.BadParameter(message, param_hint="--device")
        from envserver.cli._bench_device import compare

        compare(env, num_envs, device, seconds)
        return
    from envserver.cli._bench_loop import ROUNDS, measure

    with envserver.connect(address, key) as client:
        pool = client.open(
            env,
            num_envs=num_envs,
            workers=workers,
            buffers=buffers or min(2, num_envs),
            options=read_options(options),
            label="bench",
        )
        result = measure(env, pool, seconds, compare=not options)
    if as_json:
        typer.echo(json.dumps(result))
        return
    typer.echo(f"{env!r} under random actions, median of {ROUNDS} runs")
    typer.echo(_OURS.format_map(result))
    if peer := result["gymnasium"]:
        typer.echo(_PEER.format_map(peer))
        typer.echo(f"  ratio     {result['steps_per_second'] / peer['steps_per_second']:>15,.2f}")
