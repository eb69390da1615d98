"""PettingZoo envs for tests, and the plain loops that pools of them must equal."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import envserver
from envserver.pool.infos import one_env


class Flock(ParallelEnv):
    """The twin of fixtures/flock.c."""

    metadata = {"name": "flock"}  # noqa: RUF012

    def __init__(self, agents=3, welcome=0):
        self.welcome = welcome  # The reward for joining.
        self.possible_agents, self.episodes, self.wind = list(range(agents)), 0, 0

    def observation_space(self, agent):
        return spaces.Box(0, 2**31 - 1, (3,), np.int32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.episodes, self.t = (self.episodes + 1 if seed is None else 1), 0
        self.agents = self.possible_agents[::3]
        return self._observe(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        rewards = {agent: 10 * self.t + action + self.wind for agent, action in actions.items()}
        terminations = {agent: action == 2 for agent, action in actions.items()}
        truncations = dict.fromkeys(actions, self.t == 7)
        joining = [agent for agent in self.possible_agents if agent % 3 == self.t]
        rewards |= dict.fromkeys(joining, self.welcome)
        staying = [each for each in actions if not (terminations[each] or truncations[each])]
        self.agents = joining + staying
        obs, infos = self._observe([*actions, *joining])
        return obs, rewards, terminations, truncations, infos

    def state(self):
        self.wind += 1
        return np.array([self.episodes, self.t])

    def _observe(self, agents):
        obs = {agent: np.array([agent + 1, self.episodes, self.t], np.int32) for agent in agents}
        mask = np.array([[1, 0, 1], [0, 1, 1]], np.int8)
        return obs, {each: {"t": self.t, "action_mask": mask[(self.t + each) % 2]} for each in obs}


class Patrol(Flock):
    """In episodes of four steps, 0 plays the first, 1 the second and the fourth, and 2 the third of
    every other episode, in which 0 comes back otherwise. 3 never joins."""

    def __init__(self):
        super().__init__(4)

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.agents = [0]
        return self._observe(self.agents)

    def step(self, actions):
        self.t += 1
        self.agents = [[1], [self.episodes % 2 * 2], [1], []][self.t - 1]
        obs, infos = self._observe([*actions, *self.agents])
        return obs, dict.fromkeys(actions, self.t), dict.fromkeys(actions, True), {}, infos


def _is_padding_of(wide, own):
    wide, own = np.asarray(wide), np.asarray(own)
    corner = wide[tuple(map(slice, own.shape))]
    return np.array_equal(corner, own) and np.count_nonzero(wide) == np.count_nonzero(own)


class PlainLoop:
    """One parallel env, which checks its rows of each batch."""

    def __init__(self, env, first, limit):
        self.env, self.limit = env, limit
        self.rows = {name: first + number for number, name in enumerate(env.possible_agents)}

    def reset(self, seed=None):
        self.obs, self.infos = self.env.reset(seed=seed)
        self.playing, self.t = list(self.env.agents), 0
        self.totals = {name: [0, 0] for name in self.rows}

    def step(self, actions, batch, mode):
        rewards, terminations, truncations, acting = {}, {}, {}, self.playing
        if acting:
            own = {name: self._own_action(name, actions[self.rows[name]]) for name in acting}
            self.obs, rewards, terminations, truncations, self.infos = self.env.step(own)
            self.playing, self.t = list(self.env.agents), self.t + 1
            if self.t == self.limit:
                self.playing, truncations = [], dict.fromkeys(acting, True)
        ended = batch.ended
        for name, row in self.rows.items():
            flags = [name in acting and bool(each[name]) for each in (terminations, truncations)]
            reward = rewards[name] if name in acting else 0
            assert [batch.terminated[row], batch.truncated[row]] == flags
            assert batch.reward[row] == np.float32(reward)
            self.totals[name][0] += reward
            self.totals[name][1] += name in acting
            assert (row in ended.rows) == any(flags)
            if any(flags):
                at = ended.rows.tolist().index(row)
                assert [ended.returns[at], ended.lengths[at]] == self.totals[name]
                assert ended.env_over[at] == (not self.playing)
                assert _is_padding_of(ended.obs[at], self.obs[name])
                assert ended.info is None or _same_info(ended.info, at, self.infos[name])
        if not self.playing and (mode == "same_step" or not acting):
            self.reset()

    def check(self, batch, with_infos=True):
        for name, row in self.rows.items():
            assert batch.alive[row] == (name in self.playing)
            assert name in self.obs or not batch.obs[row].any()
            if name not in self.playing:
                continue
            assert _is_padding_of(batch.obs[row], self.obs[name])
            if batch.info is not None and with_infos:
                assert _same_info(batch.info, row, self.infos[name])
            if batch.mask is not None:
                every = np.ones(self.env.action_space(name).n)
                assert _is_padding_of(batch.mask[row], self.infos[name].get("action_mask", every))

    def _own_action(self, name, action):
        shape = self.env.action_space(name).shape
        return action[: shape[0]] if shape else action


def _same_info(batched, row, own):
    ours = one_env(batched, row)
    return ours.keys() == own.keys() and all(np.array_equal(ours[key], own[key]) for key in own)


def assert_matches_parallel(pool, make, steps, limit=0, seed=5):
    """Returns the rows' episodes. Those that are out of play get actions that are out of range."""
    mode, agents, rng = pool.plan.autoreset, pool.agents, np.random.default_rng(seed)
    loops = [PlainLoop(make(), first, limit) for first in range(0, pool.num_envs, agents)]
    batch, episodes = pool.reset(seed=seed), 0
    for number, loop in enumerate(loops):
        loop.reset(seed + number)
        loop.check(batch)
    for _ in range(steps):
        if batch.mask is not None:
            actions = envserver.sample_legal(batch.mask, rng=rng)[0]
        elif shape := pool.action_space.shape:
            actions = rng.random((pool.num_envs, *shape), np.float32)
        else:
            actions = rng.integers(pool.action_space.n, size=pool.num_envs)
        actions[~batch.alive] = np.nan if actions.dtype.kind == "f" else -7
        batch = pool.step(actions)
        episodes += len(batch.ended.rows)
        for loop in loops:
            loop.step(actions, batch, mode)
            loop.check(batch)
        due = [(mode == "disabled" and not loop.playing) or rng.random() < 0.02 for loop in loops]
        if any(due):
            batch = pool.reset(where=np.repeat(due, agents))
            for loop, is_due in zip(loops, due, strict=True):
                if is_due:
                    loop.reset()
                loop.check(batch, with_infos=is_due)
    return episodes


def _turns(env, seed):
    """PettingZoo's usual loop. It yields each mover's view, and then the outcome of each game."""
    while True:
        env.reset(seed=seed)
        seed, returns, final = None, dict.fromkeys(env.possible_agents, 0), None
        for name in env.agent_iter():
            obs, _, terminated, truncated, _ = env.last()
            if terminated or truncated:
                final = final or (name, obs, terminated)
                env.step(None)
                continue
            env.step((yield name, obs))
            for each, reward in env.rewards.items():
                returns[each] += reward
        yield *final, list(returns.values())


def assert_matches_turns(pool, make, steps, seed=5):
    """For same-step autoreset. Returns the games that ended."""
    envs, rng = [make() for _ in range(pool.num_envs)], np.random.default_rng(seed)
    loops = [_turns(env, seed + number) for number, env in enumerate(envs)]
    names, shown = envs[0].possible_agents, list(map(next, loops))
    batch, games = pool.reset(seed=seed), 0
    for _ in range(steps):
        for row, (name, obs) in enumerate(shown):
            assert names[batch.player[row]] == name
            assert all(np.array_equal(batch.obs[key][row], obs[key]) for key in obs)
            assert np.array_equal(batch.mask[row], obs["action_mask"])
        actions = envserver.sample_legal(batch.mask, rng=rng)[0]
        batch = pool.step(actions)
        shown = [loop.send(action) for loop, action in zip(loops, actions, strict=True)]
        ended = batch.ended
        assert ended.rows.tolist() == [row for row, each in enumerate(shown) if len(each) > 2]
        for at, row in enumerate(ended.rows):
            name, obs, terminated, returns = shown[row]
            assert (names[ended.player[at]], ended.terminated[at]) == (name, terminated)
            assert all(np.array_equal(ended.obs[key][at], obs[key]) for key in obs)
            assert ended.returns[at].tolist() == returns
            shown[row], games = next(loops[row]), games + 1
    return games
