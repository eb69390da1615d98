"""The examples of a text env and of a shared policy, run as they are."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_text_agent_finds_every_number_by_bisection(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["text_agent.py", "--workers=1", "--episodes=8", "--envs=8"])
    runpy.run_path(EXAMPLES / "text_agent.py", run_name="__main__")
    *_, last_words, summary = capsys.readouterr().out.splitlines()
    solved, played, longest = (
        int(word) for word in summary.replace(",", "").split() if word.isdigit()
    )
    assert (last_words, solved) == ("That is it.", played) and longest <= 10


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_shared_policy_learns_simple_spread():
    example = runpy.run_path(EXAMPLES / "ppo_shared_policy.py")
    returns = example["train"](example["Args"]())
    # Untrained, it gets about -27, and it settles between -22.5 and -20.5.
    assert np.mean(returns[:1000]) < -25 and np.mean(returns[-1000:]) > -23.5
