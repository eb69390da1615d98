"""A text env, driven as an LLM agent would drive it: `python examples/text_agent.py`.

Each env is a lookup tool that takes anything from a millisecond to a tenth of a second to answer.
With `batch_size`, the agent works on whichever envs have answered, and never waits for the slowest.
`reply` stands where a batched call to a language model would.
"""

import argparse
import re
import string
import time

import gymnasium
from gymnasium import spaces

import envserver

HIGHEST = 1000


class GuessTheNumber(gymnasium.Env):
    """It understands "guess N", and pays 1 for the right one."""

    observation_space = spaces.Text(200, charset=string.printable)
    action_space = spaces.Text(200, charset=string.printable)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = int(self.np_random.integers(1, HIGHEST + 1))
        return f"I have a number from 1 to {HIGHEST}. Answer with 'guess N'.", {}

    def step(self, action):
        time.sleep(0.1 if self.np_random.random() < 0.02 else 0.001)
        if not (guess := re.search(r"guess (\d+)", action)):
            return "Answer with 'guess N'.", 0.0, False, False, {}
        if int(guess[1]) == self.number:
            return "That is it.", 1.0, True, False, {}
        side = "more" if self.number > int(guess[1]) else "less"
        return f"It is {side} than {guess[1]}.", 0.0, False, False, {}


def reply(conversations: list[list[str]]) -> list[str]:
    """The next message of each conversation."""
    messages = []
    for conversation in map(" ".join, conversations):
        low = max(map(int, re.findall(r"more than (\d+)", conversation)), default=0)
        high = min(map(int, re.findall(r"less than (\d+)", conversation)), default=HIGHEST + 1)
        messages.append(f"It lies between {low} and {high}, so I guess {(low + high) // 2}")
    return messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--envs", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--workers", type=int, default=8, help="envs that wait need no core each")
    parser.add_argument("--episodes", type=int, default=100)
    settings = parser.parse_args()

    with envserver.connect() as client:
        pool = client.open(
            GuessTheNumber,
            settings.envs,
            batch_size=settings.batch_size,
            workers=settings.workers,
            max_episode_steps=20,
        )
        conversations: list[list[str]] = [[] for _ in range(settings.envs)]
        returns, lengths = [], []
        pool.async_reset(seed=0)
        while len(returns) < settings.episodes:
            batch = pool.recv()
            for env, last_words in zip(batch.ended.env_ids, batch.ended.obs, strict=True):
                finished, conversations[env] = [*conversations[env], last_words], []
            returns += batch.ended.returns.tolist()
            lengths += batch.ended.lengths.tolist()
            for env, message in zip(batch.env_ids, batch.obs, strict=True):
                conversations[env].append(message)
            actions = reply([conversations[env] for env in batch.env_ids])
            for env, message in zip(batch.env_ids, actions, strict=True):
                conversations[env].append(message)
            pool.send(batch.buffer, actions)

    print(*finished, sep="\n")
    print(f"solved {sum(returns):.0f} of {len(returns)}, in at most {max(lengths)} guesses each")


if __name__ == "__main__":
    main()
