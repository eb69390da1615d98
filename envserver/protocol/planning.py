"""A request and an env's spec -> how many workers, and which envs each has."""

import itertools
import math

from envserver._native.runner import BLOCK
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.messages import Open, Shard
from envserver.protocol.spec import MAX_MASK_SIZE, MAX_SMALL_BUFFERS, EnvSpec, Masks, Plan

_LONG_RUN = 4 * BLOCK
_BUFFERS_PER_WORKER = 4  # With first-ready batches, so that it has work while the trainer has some.

# What one buffer costs a trainer that does nothing but copy it, and the least work that repays
# the waking of one more worker.
_TRAINER_CALL_NS = 1000
_TRAINER_NS_PER_BYTE = 0.05
_LEAST_WORK_NS = 10_000
_RECORDING_NS = 20  # The least that a step takes to go into a replay.


def choose_workers(request: Open, spec: EnvSpec, cost_ns: float, share: int, cores: int) -> int:
    """Enough to keep up with the trainer, within this pool's share of the cores."""
    envs = request.batch_size or request.num_envs / min(request.buffers, request.num_envs)
    work = (cost_ns + (_RECORDING_NS if request.replay else 0)) * envs
    trainer = _TRAINER_CALL_NS + envs * (spec.observation.nbytes + 6) * _TRAINER_NS_PER_BYTE
    if share == cores > 1 and work / (cores - 1) < 3 * trainer:
        share -= 1  # The trainer would be busy enough to need a core of its own.
    return max(1, min(share, math.ceil(work / max(trainer, _LEAST_WORK_NS))))


def make_plan(request: Open, spec: EnvSpec, workers: int) -> Plan:
    """There may be fewer buffers and workers than asked for: none is left without an env."""
    unit = spec.row_multiple
    shard = request.shard or split_buffers(request, workers, unit)
    _require_whole_envs(request, (*shard.sizes, *shard.first_ids), unit)
    sizes = set(shard.sizes) - {0}
    if request.batch_size and (len(sizes) != 1 or request.batch_size % max(sizes)):
        raise InvalidRequest("with batch_size, a shard's buffers need one size that divides it")
    if len(shard.sizes) != len(shard.first_ids) or sum(shard.sizes) != request.num_envs:
        raise InvalidRequest("a shard needs a first id for each size, and num_envs in all")
    if spec.resets_itself and (request.autoreset != "same_step" or request.replay):
        raise InvalidRequest(
            f"{request.env} resets itself and hides its final observations, so it needs "
            'same-step autoreset (in make_vec, autoreset_mode="same_step") and cannot feed a replay'
        )
    if request.replay and (spec.observation.has_objects or spec.action.is_packed):
        raise InvalidRequest(
            f"{request.env} has observations or actions of no fixed size, such as text, and a "
            "replay stores only arrays; wrap the env so that it has none, as MiniGrid's "
            "ImgObsWrapper does"
        )
    limit = request.max_episode_steps
    if spec.resets_itself and limit:
        raise InvalidRequest(
            f"{request.env} resets itself and hides its final observations, so a truncated "
            "episode could not be bootstrapped; leave out max_episode_steps"
        )
    return Plan(
        env=request.env,
        spec=spec,
        runs=_split_workers(shard.sizes, workers, max(sizes) if request.batch_size else unit),
        first_ids=shard.first_ids,
        total=shard.total,
        autoreset=request.autoreset,
        max_episode_steps=spec.max_episode_steps if limit is None else limit,
        masks=_choose_masks(request, spec),
        on_crash=request.on_crash,
        batch_size=request.batch_size or 0,
        extras_bytes=request.extras_bytes,
    )


def split_buffers(request: Open, workers: int, unit: int = 1) -> Shard:
    """Buffers as equal as can be, the larger first. An env is `unit` rows."""
    _require_whole_envs(request, (), unit)
    buffers = (
        _count_small_buffers(request, workers, unit) if request.batch_size else request.buffers
    )
    sizes = [count * unit for count in _shares(request.num_envs // unit, buffers) if count]
    return Shard(tuple(sizes), tuple(itertools.accumulate(sizes[:-1], initial=0)))


def _count_small_buffers(request: Open, workers: int, unit: int) -> int:
    """Each is stepped as one, by one worker. A batch must be a whole number of them."""
    assert request.batch_size
    envs, per_batch = request.num_envs // unit, request.batch_size // unit
    fewest = envs // math.gcd(envs, per_batch)
    counts = [n for n in range(fewest, MAX_SMALL_BUFFERS + 1, fewest) if not envs % n]
    if not counts:
        raise InvalidRequest(
            f"batch_size={request.batch_size} would cut {request.num_envs} envs into {fewest:,} "
            f"groups, and the limit is {MAX_SMALL_BUFFERS:,}; choose one that shares a larger "
            "factor with num_envs, such as a half or a quarter of it"
        )
    return next((n for n in counts if n >= _BUFFERS_PER_WORKER * workers), counts[-1])


def _require_whole_envs(request: Open, others: tuple[int, ...], unit: int) -> None:
    if any(size % unit for size in (request.num_envs, request.batch_size or 0, *others)):
        names = "num_envs and batch_size" if request.batch_size else "num_envs"
        refusal = InvalidRequest(
            f"{request.env} has {unit} agents to an env, each with a row of its own, so {names} "
            f"must be a multiple of {unit}"
        )
        refusal.row_multiple = unit
        raise refusal


def _shares(total: int, parts: int, first: int = 0) -> list[int]:
    return [total // parts + ((part - first) % parts < total % parts) for part in range(parts)]


def _split_workers(sizes: tuple[int, ...], workers: int, unit: int) -> tuple[tuple[int, ...], ...]:
    """Leftovers go round the workers from buffer to buffer, which evens their totals."""
    runs, first, workers = [], 0, min(workers, sum(sizes) // unit)
    for size in sizes:
        block = math.lcm(unit, BLOCK)
        step = block if size >= workers * max(_LONG_RUN, 4 * block) else unit
        counts = [count * step for count in _shares(size // step, workers, first)]
        counts[-1] += size % step
        first = (first + size // step) % workers
        runs.append(tuple(counts))
    return tuple(runs)


def _choose_masks(request: Open, spec: EnvSpec) -> Masks:
    masks = request.masks or ("dense" if spec.has_mask else "off")
    if masks != "off" and not spec.has_mask:
        raise InvalidRequest(f"{request.env} has no action masks; leave out masks={masks!r}")
    if masks != "off" and spec.mask_size > MAX_MASK_SIZE:
        raise InvalidRequest(f'masks cover at most {MAX_MASK_SIZE:,} actions; use masks="off"')
    return masks
