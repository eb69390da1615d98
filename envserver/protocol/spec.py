"""What an env is, and how one pool of it is arranged."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

Natural = Annotated[int, Meta(ge=0, le=2**62)]
Autoreset = Literal["same_step", "next_step", "disabled"]
Masks = Literal["dense", "packed", "both", "off"]
OnCrash = Literal["raise", "restart"]

MAX_BUFFERS = 16  # That a trainer may ask for.
MAX_SMALL_BUFFERS = 1024  # That a pool of first-ready batches is cut into.
MAX_SEATS = 16
MAX_LEAVES = 64
MAX_MASK_SIZE = 1 << 24

# make_vec cannot know an env's language beforehand. It puts what only a Python env needs under
# this key of the options, which no env ever sees.
VECTOR_OPTION = "envserver.make_vec"
EACH_ENV_OPTION = "envserver-each-env"  # In the SB3 adapter's reset options: a list, by env id.

# How an env's path ends. A .h is PufferLib 5.0's; the last two are refused by their version.
ENV_FILES = (".c", ".so", ".h", ".cu", ".pyx")

NOT_HOSTED = "a PufferLib env offers its host no way to"

ITEM_BYTES = {"bool": 1, "float16": 2, "float32": 4, "float64": 8} | {
    f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)
}


_ArrayKind = Literal["box", "discrete", "multi_discrete", "multi_binary"]
_ObjectKind = Literal["text", "sequence", "stacked_sequence", "graph", "one_of", "custom"]
_ARRAY_KINDS, _OBJECT_KINDS = get_args(_ArrayKind), get_args(_ObjectKind)


class Space(Struct, frozen=True, omit_defaults=True):
    """A Gymnasium space, as data. Bounds are inclusive, and repeat to cover all the elements.

    It is a leaf, whose values are arrays of one shape; an object, whose values have no fixed size;
    or a dict or tuple of parts.
    """

    kind: Literal[_ArrayKind, _ObjectKind, "dict", "tuple"]
    dtype: str = ""
    shape: tuple[int, ...] = ()
    low: tuple[int | float, ...] = ()
    high: tuple[int | float, ...] = ()
    parts: tuple["Space", ...] = ()
    names: tuple[str, ...] = ()
    stands_for: "Space | None" = None  # An action space that travels flattened into this one.
    holds: tuple["Space", ...] = ()  # The spaces within an object.
    text: str = ""  # A Text's characters, or the name of a custom space's class.
    # For a box with very many bounds: the bytes of `low` and `high`, each as an LZ4 frame. Those
    # fields then hold only the least and the greatest.
    packed_bounds: tuple[bytes, ...] = ()

    @property
    def is_leaf(self) -> bool:
        return self.kind in _ARRAY_KINDS

    @property
    def is_object(self) -> bool:
        return self.kind in _OBJECT_KINDS

    @property
    def has_objects(self) -> bool:
        return self.is_object or any(part.has_objects for part in self.parts)

    @property
    def is_packed(self) -> bool:
        """Whether it is a row of bytes that holds a whole action. See packed_actions.py."""
        return self.stands_for is not None and self.stands_for.has_objects

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * ITEM_BYTES[leaf.dtype] for leaf in self.leaves())

    def leaves(self) -> Iterator["Space"]:
        """The arrays that make up one value, depth first."""
        if self.is_leaf:
            yield self
        for part in self.parts:
            yield from part.leaves()

    def whole_bounds(self) -> tuple[list[int], list[int]]:
        """Each element's lowest and highest value; empty for floats."""
        if self.dtype.startswith("float"):
            return [], []
        low, high = ([int(x) for x in b] * (self.size // len(b)) for b in (self.low, self.high))
        return low, high


class SpaceWithState(Struct, frozen=True):
    space: Space
    state: bytes  # What a Space leaves out, such as a seeded generator; as values.pack makes it.


class Value(Struct, frozen=True):
    """Something that each env has one of, which `get` and `put` reach by name."""

    space: Space
    readable: bool
    writable: bool


class InfoField(Struct, frozen=True):
    """An array that a C env has in its info."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    step_only: bool


class Traits(Struct, frozen=True):
    """What a Python env says of itself."""

    as_gymnasium: bool  # Infos take their dtypes by Gymnasium's rule, even where it rounds.
    description: bytes  # Its metadata, render_mode and spec, as values.pack makes them.
    interface: Literal["env", "parallel", "turns", "vector"] = "env"  # Two are PettingZoo's.


class EnvSpec(Struct, frozen=True, kw_only=True):
    """What a worker reports once it has loaded an env with its options."""

    name: str
    observation: Space
    action: Space
    seats: int = 1
    max_episode_steps: int = 0
    has_mask: bool = False
    values: dict[str, Value] = {}
    tables: tuple[str, ...] = ()
    render_shape: tuple[int, int] | None = None
    # How its state is saved: as bytes of its own, as a pickle, or not at all.
    states: Literal["bytes", "pickled", "none"] = "none"
    why_no_states: str = ""  # Where its kind of env has none.
    state_row_bytes: int = 0  # Of a row of get_state, if all states have one size.
    options_digest: str = ""
    state_bytes: int = 0  # Per env, for the memory budget.
    # Env i's seed: a hash of seed and i, seed + i, or seed * envs + i.
    seeding: Literal["hashed", "consecutive", "strided"] = "hashed"
    exact_rewards: bool = False  # They are kept as float64 too.
    has_attributes: bool = False  # It has attributes, methods and reset options, as in Gymnasium.
    keeps_score: bool = False  # Statistics are of whole games, which may span episodes.
    info: tuple[InfoField, ...] = ()
    packed_infos_bytes: int = 0  # Room per env and step for its info.
    row_multiple: int = 1  # Consecutive rows that are one env's agents, and stay together.
    has_agents: bool = False  # Its rows are agents, each of which may be out of play.
    partial_resets: Literal["any", "unseeded", "none"] = "any"  # Of some envs and not others.
    resets_itself: bool = False  # There is no final observation.
    traits: Traits | None = None
    frame_stack: int = 0  # The first leaf's first axis holds so many frames, newest last.

    @property
    def agents_may_leave(self) -> bool:
        return self.has_agents and not self.resets_itself

    @property
    def mask_size(self) -> int:
        """The choices of every part of an action, end to end."""
        low, high = self.action.whole_bounds()
        return sum(high) - sum(low) + len(low)


class Source(Struct, frozen=True):
    """Where a worker finds an env's code."""

    kind: Literal["c", "gym", "envpool", "factory", "pickled"]
    target: str  # A library's path, a registered id, MODULE:FACTORY, or a name to show.
    payload: tuple[bytes, ...] = ()  # Pickled functions: one for all envs, or one for each.
    search_path: tuple[str, ...] = ()
    registry: tuple[bytes, ...] = ()  # The trainer's Gymnasium registrations, pickled.
    start_method: str | None = None  # Of the trainer's multiprocessing, if that is set.
    trusted: bool = False  # The server is the trainer's own, so pickles may pass between them.
    max_episode_steps: int | None = None  # In place of a Python env's own TimeLimit.
    masks: Masks | None = None  # As the trainer asked. It tells a Python env's host to read them.
    spec: EnvSpec | None = None  # As the pool's first worker reported it.
    # For a library that serves several ids:
    name: str = ""  # The id, in place of the library's own name.
    fixed: dict[str, int | float | str] = {}  # Options that the id sets, and no trainer sees.
    defaults: dict[str, int | float | str | tuple[float, ...]] = {}  # For those absent or None.


class Plan(Struct, frozen=True, kw_only=True):
    """One pool on one server. Its layout in memory follows from this alone."""

    env: str
    spec: EnvSpec
    runs: tuple[tuple[int, ...], ...]  # How many envs each slot has in each buffer.
    first_ids: tuple[int, ...]  # The id of each buffer's first env in the trainer's pool.
    total: int | None = None  # The envs of that pool, if it spans servers.
    autoreset: Autoreset = "same_step"
    max_episode_steps: int = 0
    masks: Masks = "off"
    on_crash: OnCrash = "raise"
    batch_size: int = 0  # Of first-ready batches, each of which is several equal buffers.
    extras_bytes: int = 0  # Room for each env's extras, if it feeds a replay.

    @property
    def num_envs(self) -> int:
        return sum(map(sum, self.runs))

    @property
    def slots(self) -> int:
        return len(self.runs[0])

    @property
    def buffers_per_batch(self) -> int:
        """0 if buffers are fixed."""
        return self.batch_size and self.batch_size // max(map(sum, self.runs))

    @property
    def mask_size(self) -> int:
        return 0 if self.masks == "off" else self.spec.mask_size

    @property
    def shows_mask(self) -> bool:
        return self.masks in ("dense", "both")
