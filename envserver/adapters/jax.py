"""A pool as a JAX env: a host callback steps it, and a state keeps the calls in their order."""

import functools
import itertools
import math
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

try:
    import jax
    import jax.numpy as jnp
    from jax.experimental.buffer_callback import buffer_callback
except ModuleNotFoundError as error:
    error.add_note("envserver.adapters.jax needs JAX: pip install 'envserver[jax]'")
    raise

from envserver.pool import arguments, spaces
from envserver.pool.batch import Batch
from envserver.pool.pool import Pool
from envserver.pool.seeds import Shares
from envserver.protocol.errors import CallOrderError, InvalidRequest
from envserver.shm import columns

_STALE = (
    "this state is not the env's latest. The envs live outside JAX and cannot go back: give each "
    "state to step() once, and reset() after using the pool itself. If one compiled function has "
    "several resets, order them with reset(seed, after=state)"
)
_WITH_X64 = 'jax.config.update("jax_enable_x64", True)'

_Arrays = list[NDArray[Any]]


class TimeStep(NamedTuple):
    """A row for each env. What does not apply is None."""

    obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    final_obs: Any
    """What the step led to: an ended episode's last observation, and elsewhere `obs`."""
    mask: Any
    player: Any
    alive: Any


_COPIED = [name for name in TimeStep._fields if name not in ("obs", "final_obs")]


class JaxEnv:
    """`reset` and `step` work eagerly, and in `jit`, `scan` and `vmap`.

    Under `vmap`, each of `num_seeds` runs has an equal share of the pool's envs. Without x64,
    `float32` allows float64 observations and actions to be rounded.
    """

    def __init__(self, pool: Pool, num_seeds: int = 1, *, float32: bool = False) -> None:
        _require_usable(pool)
        self.pool = pool
        self.num_seeds = arguments.whole("num_seeds", num_seeds, 1)
        if pool.num_envs % (self.num_seeds * pool.plan.spec.row_multiple):
            raise InvalidRequest(
                f"{pool.num_envs} envs cannot be shared equally by num_seeds={num_seeds}; open a "
                f"multiple of {self.num_seeds * pool.plan.spec.row_multiple}"
            )
        self.num_envs = pool.num_envs // self.num_seeds
        self.observation_space, self.action_space = pool.observation_space, pool.action_space
        self._float32 = float32
        self._shapes()  # So that a refusal comes now.
        self._lock = threading.Lock()  # XLA may run calls that do not depend on each other at once.
        # A state is a number that no other has. Each seed's is its own, so none can be swapped.
        self._numbers = itertools.count(int.from_bytes(os.urandom(7)), self.num_seeds)
        self._offsets = np.arange(self.num_seeds, dtype=np.uint64)
        self._latest: tuple[bytes, int] | None = None  # The states, and the pool's turns.
        self._reset = jax.jit(functools.partial(self._call, self._reset_on_host))
        self._step = jax.jit(functools.partial(self._call, self._step_on_host))

    def reset(self, seed: Any, *, after: Any = None) -> tuple[jax.Array, TimeStep]:
        """Start every env anew, from a whole number or a PRNG key.

        In a compiled function, the reset waits for the step that gave the state `after`.
        """
        return self._reset(_seed_words(seed), after)  # type: ignore[no-any-return]

    def step(self, state: jax.Array, actions: Any) -> tuple[jax.Array, TimeStep]:
        """Step every env. `state` must be the latest that `reset` or `step` returned."""
        if (getattr(state, "shape", None), getattr(state, "dtype", None)) != ((2,), np.uint32):
            raise InvalidRequest(
                f"state must be one that reset() or step() returned, not {state!r:.60}"
            )
        return self._step(state, self._checked(actions))  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"JaxEnv({self.pool.plan.env}, num_envs={self.num_envs}, num_seeds={self.num_seeds})"

    # ---- While JAX traces. ----

    def _checked(self, actions: Any) -> Any:
        space = self.pool.plan.spec.action
        space = space.stands_for or space
        wanted = spaces.assemble(space, tuple(space.leaves()))

        def checked(leaf: Any, given: Any) -> Any:
            array = _as_jax("actions", given)
            if array.shape != (shape := (self.num_envs, *leaf.shape)):
                raise InvalidRequest(f"actions must have shape {shape}, not {array.shape}")
            if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4:
                array = array.astype(jnp.float32)  # NumPy does not know bfloat16 as a number.
            return jax.lax.stop_gradient(array)

        return jax.tree.map(checked, wanted, actions)

    def _shapes(self) -> TimeStep:
        """One seed's, in the dtypes that JAX has now."""
        plan = self.pool.plan
        spec, action = plan.spec, plan.spec.action.stands_for or plan.spec.action
        dtypes = {leaf.dtype for space in (spec.observation, action) for leaf in space.leaves()}
        if "float64" in dtypes and _narrowed("float64") != np.float64 and not self._float32:
            raise InvalidRequest(
                f"{plan.env} has float64 observations or actions, which JAX would round; allow "
                f"that with JaxEnv(pool, float32=True), or call {_WITH_X64}"
            )

        def rows(dtype: str, *shape: int) -> Any:
            return jax.ShapeDtypeStruct((self.num_envs, *shape), _narrowed(dtype))  # type: ignore[no-untyped-call]

        leaves = tuple(rows(leaf.dtype, *leaf.shape) for leaf in spec.observation.leaves())
        obs = spaces.assemble(spec.observation, leaves)
        fields = dict.fromkeys(_COPIED) | {
            column.field: rows(column.dtype, *column.shape)
            for column in columns.declare(plan)
            if column.role == "result" and column.field in _COPIED
        }
        return TimeStep(obs=obs, final_obs=None if spec.resets_itself else obs, **fields)

    def _call(self, work: Callable[..., Batch], words: Any, other: Any) -> tuple[Any, TimeStep]:
        """Have the host do `work`, once for all the seeds. `words` are a seed or a state."""
        flatten: Callable[[Any], tuple[list[Any], Any]] = jax.tree.flatten
        state, step = jax.ShapeDtypeStruct((2,), np.uint32), self._shapes()  # type: ignore[no-untyped-call]
        (obs, obs_tree), (final, final_tree) = flatten(step.obs), flatten(step.final_obs)
        fields = {name: getattr(step, name) for name in _COPIED if getattr(step, name) is not None}
        shapes, results = flatten((state, fields, obs, final))  # As `_write` takes them.
        inputs, given = flatten(other)

        def fill(_context: object, outputs: Any, words: Any, inputs: Any) -> None:
            axes = words.ndim - 1  # Those that vmap added.
            self._require_seeds(math.prod(words.shape[:axes]))
            with self._lock:
                batch = work(np.asarray(words).tobytes(), given.unflatten(_joined(inputs, axes)))
                self._write(batch, *results.unflatten(_joined(outputs, axes)))

        def returned(words: Any, inputs: Any) -> _Arrays:
            outputs = [np.empty(words.shape[:-1] + each.shape, each.dtype) for each in shapes]
            fill(None, outputs, words, inputs)
            return outputs

        # On a CPU XLA's own buffers are written, which is many times faster than returning arrays.
        cpu = buffer_callback(fill, shapes, vmap_method="broadcast_all")
        others = functools.partial(jax.pure_callback, returned, shapes, vmap_method="broadcast_all")
        arrays = jax.lax.platform_dependent(words, inputs, cpu=cpu, default=others)
        state, fields, obs, final = results.unflatten(arrays)
        fields |= {"obs": obs_tree.unflatten(obs), "final_obs": final_tree.unflatten(final)}
        return state, step._replace(**fields)

    # ---- On the host, as the computation runs. ----

    def _require_seeds(self, count: int) -> None:
        if count != self.num_seeds:
            raise InvalidRequest(
                f"this JaxEnv has num_seeds={self.num_seeds}, and was called for {count}; vmap "
                "over that many seeds, which may be equal, or make it with the right num_seeds"
            )

    def _reset_on_host(self, words: bytes, _after: Any) -> Batch:
        return self.pool.reset(Shares(np.frombuffer(words, np.int64).tolist()))

    def _step_on_host(self, states: bytes, actions: Any) -> Batch:
        if self._latest != (states, self.pool.turns):
            raise CallOrderError(_STALE)
        return self.pool.step(actions)

    def _write(self, batch: Batch, state: Any, fields: Any, obs: _Arrays, final: _Arrays) -> None:
        for name, output in fields.items():
            output[...] = getattr(batch, name)
        for output, leaf in zip(obs, jax.tree.leaves(batch.obs), strict=True):
            output[...] = _fitted("an observation", leaf, output.dtype)
        last = jax.tree.leaves(batch.ended.obs)  # Empty for an env that hides them, as is `final`.
        for output, current, leaf in zip(final, obs, last, strict=False):
            output[...] = current
            if len(leaf):
                output[batch.ended.rows] = _fitted("an observation", leaf, output.dtype)
        states = self._offsets + next(self._numbers)
        state[...] = states.view(np.uint32)
        self._latest = states.tobytes(), self.pool.turns


def _require_usable(pool: Pool) -> None:
    if not isinstance(pool, Pool):
        raise InvalidRequest(f"JaxEnv takes a pool from connect().open(), not {pool!r:.60}")
    plan = pool.plan
    if plan.spec.observation.has_objects or plan.spec.action.is_packed:
        raise InvalidRequest(
            f"{plan.env} has observations or actions of no fixed size, such as text, and JAX takes "
            "only arrays; wrap the env so that it has none"
        )
    refusals = {
        "device=": (pool.device, "JAX moves the results to its device itself"),
        "batch_size=": (pool.batch_size, "it steps every env"),
        'autoreset="disabled"': (plan.autoreset == "disabled", "it cannot reset only some envs"),
        'masks="packed"': (plan.masks == "packed", "it gives dense masks"),
        'on_crash="restart"': (plan.on_crash == "restart", "a lost episode has no final_obs"),
    }
    for setting, (used, reason) in refusals.items():
        if used:
            raise InvalidRequest(f"open a JaxEnv's pool without {setting}: {reason}")


def _seed_words(seed: Any) -> Any:
    """The low and the high half of an int64, which JAX may not have."""
    if not isinstance(seed, jax.Array):
        return np.array([arguments.whole("seed", seed, 0, 2**63 - 1)]).view(np.uint32)
    is_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    if (is_key and not seed.shape) or (seed.shape == (2,) and seed.dtype == np.uint32):
        return jax.random.bits(seed, (2,), jnp.uint32) >> np.array([0, 1], np.uint32)
    if seed.shape or not jnp.issubdtype(seed.dtype, jnp.integer):
        raise InvalidRequest(
            f"seed must be one whole number or PRNG key, not {seed.dtype}{list(seed.shape)}; for "
            "several, use jax.vmap(env.reset)"
        )
    high = seed >> 32 if seed.dtype.itemsize == 8 else -(seed < 0).astype(jnp.int32)
    return jnp.stack([seed.astype(jnp.uint32), high.astype(jnp.uint32)])


def _as_jax(name: str, value: Any) -> Any:
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = arguments.numeric_array(name, value)
    return _fitted(name, array, _narrowed(array.dtype))


def _narrowed(dtype: Any) -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _fitted(name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """In JAX's dtype. A float may be rounded, but no value may be lost."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    lost = np.isinf(narrow) & np.isfinite(array) if dtype.kind == "f" else narrow != array
    if lost.any():
        raise InvalidRequest(f"{name} has {array[lost][0]}, which is no {dtype}; call {_WITH_X64}")
    return narrow


def _joined(buffers: Any, axes: int) -> _Arrays:
    """With the seeds' rows end to end, as the pool has them."""
    arrays = list(map(np.asarray, buffers))
    return [each.reshape(-1, *each.shape[axes + 1 :]) for each in arrays] if axes else arrays
