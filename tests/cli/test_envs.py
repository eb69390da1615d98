"""`envserver envs`: the list, the search and one env's page."""

import pytest
from typer.testing import CliRunner

from envserver import InvalidRequest
from envserver.cli.main import app
from envserver.envs import registry


def envs(*arguments):
    runner = CliRunner(env={"COLUMNS": "100"})
    return runner.invoke(app, ["envs", *arguments], catch_exceptions=False).stdout


def test_every_built_in_is_listed_once_under_its_family_on_one_screen():
    listing = envs()
    assert len(listing.splitlines()) < 70 and max(map(len, listing.splitlines())) <= 100
    families = registry.families().items()
    for (title, names), part in zip(families, listing.split("\n\n"), strict=False):
        assert part.startswith(f"{title} ({len(names)})\n")
        assert all(part.split().count(name) == 1 for name in names)


def test_a_word_finds_ids_and_families():
    def found(word):
        return sorted(set(envs(word).split()) & set(registry.names()))

    assert found("PITFALL") == ["ALE/Pitfall-v5", "ALE/Pitfall2-v5"]
    assert found("atari") == sorted(name for name in registry.names() if name.startswith("ALE/"))
    assert found("ms_pacman") == ["ALE/MsPacman-v5"]
    assert found("space invaders") == ["ALE/SpaceInvaders-v5"]
    with pytest.raises(InvalidRequest, match="gym:LunarLander-v3"):
        envs("lunar")
    with pytest.raises(InvalidRequest, match=r"but Ant-v5 is$"):
        envs("Ant-v3")
    with pytest.raises(InvalidRequest, match="did you mean 'CartPole-v1'"):
        envs("CardPole-v1")
    with pytest.raises(InvalidRequest, match="did you mean 'gym:FrozenLake-v1'"):
        envs("FrozenLake-v1")


def test_an_id_shows_its_spaces_under_the_options_that_are_given():
    page = envs("ALE/Pong-v5", "--option", "stack_num=2")
    assert "Box(0, 255, (2, 84, 84), uint8)" in page and "Discrete(6)" in page
    assert "  repeat_action_probability=" in page and "  rom=" not in page
    assert "() stands for (0.7, inf)" in envs("Hopper-v5")
    assert "Discrete(16)" in envs("gym:FrozenLake-v1")
