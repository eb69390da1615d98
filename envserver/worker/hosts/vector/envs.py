"""`Vectorized` envs: a Gymnasium vector env for each run.

A vector env steps all of its envs or none, and has an autoreset mode of its own. Where it has reset
an env by the time that the runner asks, the runner gets that reset.
"""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array
from msgspec.structs import replace
from numpy.typing import NDArray

from envserver._native.python_driver import PythonDriver
from envserver.protocol import info_records
from envserver.protocol.spec import Autoreset, EnvSpec, Plan
from envserver.worker.hosts.gymnasium import masks, spaces
from envserver.worker.hosts.gymnasium.faults import Fault
from envserver.worker.hosts.gymnasium.making import Maker
from envserver.worker.hosts.vector import infos
from envserver.worker.hosts.vector.many import Many
from envserver.worker.hosts.whole_runs import Columns, Flags, Run, WholeRuns

_Info = dict[Any, Any]
_OWN_MODE: dict[AutoresetMode, Autoreset] = {
    AutoresetMode.NEXT_STEP: "next_step",
    AutoresetMode.SAME_STEP: "same_step",
    AutoresetMode.DISABLED: "disabled",
}
_FINAL_KEYS = ("final_obs", "_final_obs", "final_info", "_final_info")


def complete_spec(spec: EnvSpec, many: Many) -> EnvSpec:
    """`spec` is that of `many` as a Gymnasium env."""
    assert spec.traits
    return replace(
        spec,
        name=many.spec.id if many.spec else type(many.env.unwrapped).__name__,
        has_attributes=False,
        partial_resets="any" if many.takes_reset_mask else "none",
        states="none",
        why_no_states="a vector env gives no way to save one env's state",
        traits=replace(spec.traits, interface="vector"),
    )


class VectorEnvs(WholeRuns):
    _culprit = "the vector env from env {} on"

    def __init__(self, maker: Maker, plan: Plan, columns: Columns) -> None:
        super().__init__(maker, plan, columns)
        self._batched: dict[int, list[spaces.Leaf]] = {}  # By the size of a run.
        self._awaiting: dict[int, Flags] = {}  # Envs that their vector env's next step will reset.
        self._records: list[info_records.Entries] = []
        # The latest step's, until the runner has said which episodes ended: its observations, its
        # info, and the envs that it has reset.
        self._stepped: tuple[Any, _Info, Flags] | None = None

    def finish(self, first: int, count: int) -> bytes:
        self._sort_infos(self._runs[first], np.zeros(count, bool))
        records, self._records = self._records, []
        return (info_records.write(records) if records else b"") + super().finish(first, count)

    def _many(self, run: Run) -> Many:
        return self.envs[run.first]  # type: ignore[return-value]

    def _make_run(self, run: Run, replacing: bool) -> None:
        self.make(run.first, replacing, run.count)
        self._check_plan(self._many(run))
        self._awaiting[run.first] = np.zeros(run.count, bool)
        self._batched[run.count] = [
            spaces.Leaf(replace(end, shape=(run.count, *end.shape)), path, broadcast=False)
            for path, end in spaces.ends(self._spec.observation)
            if end.is_leaf
        ]

    def _check_plan(self, many: Many) -> None:
        """Any mode but its own takes resets of single envs, and none in which an env must wait."""
        own, wanted = _OWN_MODE[many.mode], self._plan.autoreset
        modes = {own}
        if many.takes_reset_mask and own != "same_step":
            modes |= {"same_step", "disabled"}
        if wanted not in modes:
            raise Fault(
                f"has {own} autoreset, from which {wanted} cannot be made; open it with autoreset= "
                f"(in make_vec, autoreset_mode=) {' or '.join(map(repr, sorted(modes)))}"
            )
        if self._plan.max_episode_steps and (wanted == "next_step" or not many.takes_reset_mask):
            raise Fault(
                "cannot have one env's episode ended from outside; leave out max_episode_steps, "
                "and give the vector env its own limit"
            )
        self._check_limit(many.own_limit)

    def _step(self, driver: PythonDriver, run: Run) -> None:
        many, awaiting = self._many(run), self._awaiting[run.first]
        if run.idle.all() and not awaiting.all():  # They were lost with a worker, and await resets.
            return
        result = many.env.step(self._actions(run, many))
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise Fault(f"returned {result!r:.80} from step(), not five batches")
        obs, reward, terminated, truncated, info = result
        run.reward[:] = run.rows["exact_reward"][:] = _one_each("rewards", reward, run)
        run.terminated[:] = _one_each("terminated", terminated, run)
        run.truncated[:] = _one_each("truncated", truncated, run)
        ended = run.terminated | run.truncated
        self._show(run, obs, info, None)
        if many.mode is AutoresetMode.SAME_STEP and ended.any():
            self._show_final(driver, run, info, ended)
        elif many.mode is AutoresetMode.NEXT_STEP:
            self._awaiting[run.first] = ended
        self._stepped = obs, info, ended if many.mode is AutoresetMode.SAME_STEP else awaiting

    def _reset(self, driver: PythonDriver, run: Run, is_autoreset: bool) -> None:
        many, wanted = self._many(run), run.reset != 0
        if self._stepped:
            obs, info, done = self._stepped
            if many.mode is AutoresetMode.SAME_STEP:
                self._show(run, obs, info, done)
            wanted &= ~done
            self._sort_infos(run, wanted)
        if not wanted.any():
            return
        if not (wanted.all() or many.takes_reset_mask):
            raise Fault("can only reset all of its envs at once")
        arguments: _Info = {} if wanted.all() else {"options": {"reset_mask": wanted.copy()}}
        if not is_autoreset:
            arguments["seed"] = self._seed(run, wanted)
        obs, info = self.fit_reset(many.env.reset(**arguments))
        self._notice_masks(info)
        self._awaiting[run.first] = self._awaiting[run.first] & ~wanted
        self._show(run, obs, info, wanted)
        self._records += infos.entries(info, wanted, run.first, False, self.trusted)

    def _seed(self, run: Run, wanted: Flags) -> Any:
        """One number where that says it all, since many vector envs take nothing else."""
        seeds, rows = run.seeds(), np.flatnonzero(wanted).tolist()
        given = {None if (seed := seeds[row]) is None else seed - row for row in rows}
        lone = given.pop()
        seed = self._seed_for(run.first, lone)
        return seeds if given or (lone or 0) < 0 else seed

    def _actions(self, run: Run, many: Many) -> Any:
        actions = run.rows["action"].astype(self.action_dtype)
        if not self.encodes_actions:
            return actions
        singles = [self.decode_action(run.first + row, each) for row, each in enumerate(actions)]
        batch: Any = create_empty_array(many.action_space, run.count)
        return concatenate(many.action_space, singles, batch)

    def _show(self, run: Run, obs: Any, info: _Info, which: Flags | None) -> None:
        """Some rows of a batch of observations, or all."""
        rows = slice(None) if which is None else which
        for number, leaf in enumerate(self._batched[run.count]):
            run.rows[f"obs.{number}"][rows] = leaf.fit(obs)[rows]
        if self.objects:
            for row in np.arange(run.count)[rows].tolist():
                self.objects.keep(run.first + row, obs, row)
        self._show_masks(run, info, rows)

    def _show_masks(self, run: Run, info: _Info, rows: Flags | slice) -> None:
        if not self._mask_size:
            return
        allowed = np.ones((run.count, self._mask_size), bool)
        if masks.KEY in info:
            given = np.asarray(info[masks.KEY])
            if given.size != allowed.size or given.dtype.kind not in "biuf":
                raise Fault(f'needs an array of shape {allowed.shape} as info["action_mask"]')
            present = np.asarray(info.get(f"_{masks.KEY}", True), bool).reshape(-1, 1)
            allowed = (given.reshape(allowed.shape) != 0) | ~present
        run.show_masks(allowed[rows], rows)

    def _show_final(self, driver: PythonDriver, run: Run, info: _Info, ended: Flags) -> None:
        if (final := info.get("final_obs")) is None:
            raise Fault('has same-step autoreset, and ended an episode with no info["final_obs"]')
        if isinstance(final, np.ndarray) and final.dtype.hasobject:
            for row in np.flatnonzero(ended).tolist():
                driver.show(run.first + row, final[row])
            self._show_masks(run, info.get("final_info", {}), ended)
        else:
            self._show(run, final, info.get("final_info", {}), ended)

    def _sort_infos(self, run: Run, to_reset: Flags) -> None:
        """A step's info is final for the envs whose reset's will take its place."""
        if not self._stepped:
            return
        (_, info, done), self._stepped = self._stepped, None
        if not info:
            return
        shown = {key: info[key] for key in info if key not in _FINAL_KEYS}
        self._records += infos.entries(shown, ~to_reset, run.first, False, self.trusted)
        if self._same_step:
            for each, rows in ((shown, to_reset), (info.get("final_info", {}), done)):
                self._records += infos.entries(each, rows, run.first, True, self.trusted)


def _one_each(name: str, value: Any, run: Run) -> NDArray[Any]:
    array = np.asarray(value)
    if array.shape != (run.count,) or array.dtype.kind not in "biuf" or (array != array).any():
        raise Fault(f"returned {value!r:.80} as {name}, not a number for each env, and no NaN")
    return array
