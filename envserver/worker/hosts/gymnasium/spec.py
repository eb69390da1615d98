"""A new env's attributes -> the pool's EnvSpec. The env is neither reset nor stepped."""

import hashlib
import sys

import gymnasium
from msgspec.structs import replace

from envserver.protocol import values
from envserver.protocol.spec import EnvSpec, Space, Traits
from envserver.worker.hosts.gymnasium import masks, spaces
from envserver.worker.hosts.gymnasium.making import Env, Maker, wrappers

_INFO_BYTES = 4096  # For each env and step. Infos that need more go by message.
_MOST_MASK_BYTES = 1 << 18


def read_spec(env: Env, maker: Maker) -> EnvSpec:
    """Under an adapter the env decides what a masked action does, unless `masks` was given."""
    source, adapter = maker.source, maker.adapter
    observation = spaces.observation_space(getattr(env, "observation_space", None))
    action = spaces.action_space(getattr(env, "action_space", None))
    settings = [sorted(maker.options.items()), source.max_episode_steps]
    spec = EnvSpec(
        name=env.spec.id if env.spec else type(env.unwrapped).__name__,
        observation=observation,
        action=action,
        states="pickled" if source.trusted else "none",
        options_digest=hashlib.sha256(values.pack(settings)).hexdigest(),
        seeding="consecutive",
        exact_rewards=True,
        has_attributes=True,
        frame_stack=_frame_stack(env, observation),
    )
    asked = source.masks not in (None, "off")
    offered = masks.can_be_masked(spec) and (asked or masks.names_the_key(env, observation))
    object_bytes = 2 * spaces.room(observation, with_arrays=False)  # A final observation's too.
    return replace(
        spec,
        has_mask=offered and (asked or not adapter),
        packed_infos_bytes=_INFO_BYTES + offered * mask_room(spec) + object_bytes,
        traits=Traits(adapter == "gymnasium", _describe(env, offered, source.trusted)),
    )


def mask_room(spec: EnvSpec) -> int:
    """For a mask in an info."""
    return min(8 * spec.mask_size, _MOST_MASK_BYTES)


def _frame_stack(env: Env, observation: Space) -> int:
    """That of a FrameStackObservation, unless a wrapper around it has changed the first axis."""
    for wrapper in wrappers(env):
        if isinstance(wrapper, gymnasium.wrappers.FrameStackObservation):
            shapes, size = (leaf.shape for leaf in observation.leaves()), int(wrapper.stack_size)
            return size if next(shapes, ())[:1] == (size,) else 0
    return 0


def _describe(env: Env, offers_masks: bool, trusted: bool) -> bytes:
    registration = None
    if spec := env.spec:
        limit = spec.max_episode_steps
        registration = {
            "id": spec.id,
            "entry_point": spec.entry_point if isinstance(spec.entry_point, str) else None,
            "reward_threshold": spec.reward_threshold,
            "nondeterministic": spec.nondeterministic,
            "max_episode_steps": None if limit == sys.maxsize else limit,
            "kwargs": spec.kwargs,
        }
    described = {
        "metadata": env.metadata,
        "render_mode": env.render_mode,
        "spec": registration,
        "offers_masks": offers_masks,
        "space_states": [
            spaces.state(each, trusted) for each in (env.observation_space, env.action_space)
        ],
    }
    return values.pack(described, lenient=True)
