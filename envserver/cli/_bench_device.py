"""`envserver bench --device`: the ways of getting batches to a GPU, timed in turn."""

import importlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import typer
from gymnasium import spaces

import envserver
from envserver.cli import _bench_loop as loops
from envserver.gpu.cuda import Device

_WARM_UP_SECONDS = 0.1
_HIDDEN = 256
_COPIES_PER_WAIT = 8

_COPIER, _PAGEABLE = "copier", "pageable .to(device)"
_CONTENDERS: dict[str, dict[str, Any]] = {
    _COPIER: {"staging": "copier", "copy": False},
    "copier, copy=True": {"staging": "copier", "copy": True},
    "pinned, in the trainer": {"staging": "trainer", "copy": False},
    _PAGEABLE: {"device": None, "copy": False},
}


def compare(env: str, num_envs: int, device: str, seconds: float) -> None:
    """Give each contender `seconds` alone and `seconds` with a policy, and print the medians."""
    if device == "cpu":
        raise typer.BadParameter("leave it out to time the CPU", param_hint="--device")
    try:
        device = Device(device).name
    except envserver.InvalidRequest as error:
        raise typer.BadParameter(str(error), param_hint="--device") from None
    torch = _Torch(device)
    with envserver.connect() as client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        contenders, workers = {}, None
        for name, settings in _CONTENDERS.items():
            settings = {"device": device, "workers": workers, "label": "bench"} | settings
            pool = client.open(env, num_envs, buffers=min(2, num_envs), **settings)
            workers = pool.plan.slots  # Left to the server, later pools would get fewer.
            contenders[name] = _Contender(pool, torch)
        runs = {("link", ""): torch.pinned_copies(contenders[_COPIER].batch_bytes)}
        for name, contender in contenders.items():
            runs |= {(name, "alone"): contender.move_until, (name, "policy"): contender.act_until}
        for run in runs.values():
            loops.rate(run, _WARM_UP_SECONDS)
        medians = loops.median_rates(runs, seconds)
    typer.echo(f"{env!r} to {device} ({torch.card}), num_envs={num_envs}, workers={workers}")
    _report(medians)


def _report(medians: dict[tuple[str, str], float]) -> None:
    link, pageable = medians["link", ""], medians[_PAGEABLE, "policy"]
    corner = f"median of {loops.ROUNDS} runs"
    typer.echo(f"  {corner:<24}{'random actions':>22}{'with a policy':>34}")
    typer.echo(f"  {'raw pinned copies':<24}{link / 1e9:>9.2f} GB/s")
    for name in _CONTENDERS:
        alone, rate = medians[name, "alone"], medians[name, "policy"]
        typer.echo(
            f"  {name:<24}{alone / 1e9:>9.2f} GB/s {alone / link:>7.0%}"
            f"{rate:>17,.0f} steps/s {rate / pageable:>7.2f}x"
        )
    best = max(_CONTENDERS, key=lambda name: medians[name, "policy"])
    typer.echo(f"  fastest with a policy: {best}")


class _Torch:
    """The trainer's side: torch on the device."""

    def __init__(self, device: str) -> None:
        try:
            self.torch: Any = importlib.import_module("torch")
        except ImportError:
            message = "the comparison runs a torch policy; pip install torch"
            raise typer.BadParameter(message, param_hint="--device") from None
        if not self.torch.cuda.is_available():
            message = f"torch {self.torch.__version__} cannot use CUDA; install a CUDA build"
            raise typer.BadParameter(message, param_hint="--device")
        self.torch.cuda.set_device(device)
        self.device, self.card = device, self.torch.cuda.get_device_name(device)

    def tensor(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return self.torch.from_numpy(array).to(self.device)
        return self.torch.from_dlpack(array)

    def pinned_copies(self, size: int) -> loops.Run:
        """Count the bytes of pinned copies as large as a batch, with nothing between them."""
        source = self.torch.zeros(size, dtype=self.torch.uint8).pin_memory()
        target = self.torch.empty_like(source, device=self.device)

        def copy() -> None:
            for _ in range(_COPIES_PER_WAIT):
                target.copy_(source, non_blocking=True)
            self.torch.cuda.synchronize()

        return loops.repeating(copy, _COPIES_PER_WAIT * size)

    def network_policy(self, pool: envserver.Pool) -> loops.Policy:
        """An untrained network with one hidden layer, the same for every contender."""
        torch, nn, space = self.torch, self.torch.nn, pool.action_space
        if not isinstance(space, spaces.Discrete | spaces.Box):
            raise envserver.InvalidRequest(f"the policy takes Discrete or Box actions, not {space}")
        inputs = sum(leaf.size for leaf in pool.plan.spec.observation.leaves())
        outputs = int(space.n) if isinstance(space, spaces.Discrete) else math.prod(space.shape)
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, outputs))
        network.to(self.device).requires_grad_(False)

        def act(batch: envserver.Batch) -> Any:
            rows = len(batch.env_ids)
            for outcome in (batch.reward, batch.terminated, batch.truncated):
                self.tensor(outcome)
            parts = [self.tensor(leaf).reshape(rows, -1).float() for leaf in _leaves(batch.obs)]
            scores = network(parts[0] if len(parts) == 1 else torch.cat(parts, 1))
            if isinstance(space, spaces.Box):
                actions = scores.tanh().reshape(rows, *space.shape)
            else:
                if batch.mask is not None:
                    scores = scores.masked_fill(~self.tensor(batch.mask), -math.inf)
                actions = scores.argmax(1) + int(space.start)
            return actions if pool.device else actions.cpu().numpy()

        return act


class _Contender:
    """One pool, which either only brings its batches to the device or runs a policy on them."""

    def __init__(self, pool: envserver.Pool, torch: _Torch) -> None:
        self._pool, self._torch = pool, torch
        self._random, self._network = loops.random_policy(pool), torch.network_policy(pool)
        self.batch_bytes = sum(array.nbytes for array in self._moved(pool.reset()))
        self.batch_bytes //= len(pool.buffer_slices)
        self._loop, self._bytes = loops.PoolLoop(pool, self._network), 0

    def move_until(self, deadline: float) -> int:
        """Count the bytes that reach the device."""
        self._loop.policy, self._bytes = self._move, 0
        self._loop.run_until(deadline)
        return self._bytes

    def act_until(self, deadline: float) -> int:
        """Count env steps."""
        self._loop.policy = self._network
        return self._loop.run_until(deadline)

    def _move(self, batch: envserver.Batch) -> Any:
        for array in self._moved(batch):
            self._bytes += array.nbytes
            if not self._pool.device:
                self._torch.tensor(array)
        return self._random(batch)

    def _moved(self, batch: envserver.Batch) -> Iterator[Any]:
        """The pageable copy is spared the final observations, which few trainers would move."""
        final = batch.ended.obs if self._pool.device else None
        fields = (batch.obs, batch.reward, batch.terminated, batch.truncated, batch.mask, final)
        return _leaves(fields)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    elif value is not None:
        yield value
