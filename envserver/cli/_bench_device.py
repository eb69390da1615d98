"""`envserver bench --device`: the ways of getting batches to a GPU, timed in turn."""

import importlib
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import typer
from gymnasium import spaces

import envserver
from envserver.cli._bench_loop import Policy, PoolLoop, random_policy
from envserver.gpu.cuda import Device

_ROUNDS = 5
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
        link = torch.link_timer(contenders[_COPIER].batch_bytes)
        timers = {("link", ""): link}
        for name, contender in contenders.items():
            timers |= {(name, "alone"): contender.bandwidth, (name, "policy"): contender.rate}
        for timer in timers.values():
            timer(_WARM_UP_SECONDS)
        rounds = [[timer(seconds / _ROUNDS) for timer in timers.values()] for _ in range(_ROUNDS)]
    medians = dict(zip(timers, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    typer.echo(f"{env!r} to {device} ({torch.card}), num_envs={num_envs}, workers={workers}")
    typer.echo(_describe(medians))


def _describe(medians: dict[tuple[str, str], float]) -> str:
    link, pageable = medians["link", ""], medians[_PAGEABLE, "policy"]
    lines = [
        f"{f'  median of {_ROUNDS} runs':<26}{'random actions':>22}{'with a policy':>34}",
        f"  {'raw pinned copies':<24}{link / 1e9:>9.2f} GB/s",
    ]
    for name in _CONTENDERS:
        alone, rate = medians[name, "alone"], medians[name, "policy"]
        lines.append(
            f"  {name:<24}{alone / 1e9:>9.2f} GB/s {alone / link:>7.0%}"
            f"{rate:>17,.0f} steps/s {rate / pageable:>7.2f}x"
        )
    best = max(_CONTENDERS, key=lambda name: medians[name, "policy"])
    return "\n".join([*lines, f"  fastest with a policy: {best}"])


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

    def link_timer(self, size: int) -> Callable[[float], float]:
        """Bytes a second, of pinned copies as large as a batch with nothing between them."""
        torch = self.torch
        source = torch.zeros(size, dtype=torch.uint8).pin_memory()
        target = torch.empty_like(source, device=self.device)

        def timer(seconds: float) -> float:
            torch.cuda.synchronize()
            start, copies = time.monotonic(), 0
            while not copies or time.monotonic() < start + seconds:
                for _ in range(_COPIES_PER_WAIT):
                    target.copy_(source, non_blocking=True)
                torch.cuda.synchronize()
                copies += _COPIES_PER_WAIT
            return copies * size / (time.monotonic() - start)

        return timer

    def network_policy(self, pool: envserver.Pool) -> Policy:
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
        self._random, self._network = random_policy(pool), torch.network_policy(pool)
        self._policy, self._bytes = self._network, 0
        self.batch_bytes = sum(array.nbytes for array in self._moved(pool.reset()))
        self.batch_bytes //= len(pool.buffer_slices)
        self._loop = PoolLoop(pool, lambda batch: self._policy(batch))

    def bandwidth(self, seconds: float) -> float:
        """Bytes that reach the device in a second."""
        self._policy, self._bytes = self._move, 0
        start = time.monotonic()
        self._loop.run_until(start + seconds)
        return self._bytes / (time.monotonic() - start)

    def rate(self, seconds: float) -> float:
        """Env steps in a second."""
        self._policy = self._network
        return self._loop.rate(seconds)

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
