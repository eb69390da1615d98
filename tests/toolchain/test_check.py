"""`envserver check` passes sound envs, and names each fault that is planted in one."""

import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from envserver.cli.main import app
from envserver.envs import registry
from envserver.toolchain import compiler

pytestmark = pytest.mark.native

PLANTED = Path(__file__).with_name("planted.c")
PUFFERLIB = Path(__file__).parents[1] / "pufferlib" / "envs"


def check(env, *flags):
    result = CliRunner().invoke(
        app, ["check", str(env), "--steps=40", *flags], catch_exceptions=False
    )
    assert result.exit_code == ("FAULT" in result.output)
    return result.output


@pytest.fixture(scope="module")
def planted():
    return compiler.cached_library(PLANTED)


@pytest.mark.parametrize("env", [*registry.basic_names(), PLANTED], ids=lambda env: Path(env).stem)
def test_a_sound_env_passes_and_is_timed(env):
    report = check(env)
    assert report.endswith("No faults found.\n")
    assert not re.search("no step changed|subnormal", report)
    assert re.search(r"speed: [1-9][\d,]+ steps/s", report)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("pid", "two runs with the same seed differ at reset"),
        ("global", "keep state in a global or static variable"),
        ("leftover", "reset leaves something as the last episode had it"),
        ("past_row", "at step 5, it writes past the end of its observation"),
        ("before_row", "at step 5, it writes before the start of its observation"),
        ("past_state", "step writes 4 bytes past the end of its state"),
        ("past_reward", "step writes past its rewards"),
        ("past_mask", "mask allows an action that is past the end"),
        ("past_picture", "render writes past the end of its picture"),
        ("nan", "at step 5, its observation[1] is nan"),
        ("nan_reward", "at step 1, its reward is nan"),
        ("final_outside", "at step 5, its observation[1] is 1.5, outside its space of 0.0 to 1.0"),
        ("empty_mask", "has no legal action"),
        ("pointer", "its snapshots hold a pointer"),
        ("unnamed_log", "es_log writes to position 2"),
        ("wrong_actions", "was killed by SIGSEGV"),
        ("crash", "in init, it was killed by SIGSEGV. Its last output:\n       the map is missing"),
        ("exit", "in init, it exited with status 0"),
        ("refusal", "env 0: the map is missing"),
    ],
)
def test_a_planted_fault_is_the_one_reported(planted, fault, words):
    report = check(planted, "--option", f"fault={fault}")
    assert words in report.partition("FAULT")[2]
    assert report.endswith("1 fault found.\n")


@pytest.mark.parametrize(("fault", "words"), [("blind", "no step changed"), ("integer", ".dtype")])
def test_a_likely_slip_gets_a_note(planted, fault, words):
    assert words in check(planted, f"--option=fault={fault}").partition("note")[2]


def test_a_slow_env_is_not_taken_for_a_hung_one(planted):
    assert check(planted, "--option=fault=slow", "--timeout=5").endswith("No faults found.\n")


def test_the_manuals_example_passes(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/reference/c-envs.md").read_text()
    (tmp_path / "nim.c").write_text(re.search(r"(?s)```c\n(.*?)```", manual)[1])
    assert not re.search("FAULT|note", check(tmp_path / "nim.c"))


def test_a_hang_is_cut_short(planted):
    assert "did not finish within 0.5 s" in check(planted, "--option=fault=hang", "--timeout=0.5")


@pytest.mark.parametrize(
    ("macro", "words"), [("RAND", "it calls rand()"), ("OLD_ABI", "built for ABI version 99")]
)
def test_a_fault_in_the_library_itself_is_reported(tmp_path, macro, words):
    compiler.build(PLANTED, tmp_path / "env.so", [f"-D{macro}"])
    assert words in check(tmp_path / "env.so").partition("FAULT")[2]


def test_pufferlib_envs_pass_with_a_note_on_rand():
    relay = check(PUFFERLIB / "relay/binding.c", "--option=players=3", "--option", "horizon = 9")
    assert "3 agents to an env" in relay
    assert "whatever the other envs do" in relay
    assert "FAULT" not in relay
    options = ["--option=observation_shape=[5]", "--option=actions=2", "--option=length=4"]
    assert "note   it calls rand()" in check(PUFFERLIB / "tally/binding.c", *options)
