"""The PPO example and `envserver bench --device`."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from envserver.cli import _bench_device
from envserver.cli.main import app

EXAMPLE = Path(__file__).parents[2] / "examples" / "ppo_gpu.py"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_example_learns(request, device, monkeypatch, capsys):
    if device != "cpu":
        request.getfixturevalue("real")
    torch.set_num_threads(1)
    monkeypatch.setattr(sys, "argv", ["", f"--device={device}", "--num-envs=64", "--updates=40"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    returns = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert returns[0] < 30 and max(returns) > 150


@pytest.fixture
def torch_on_the_simulation(simulated, monkeypatch):
    """torch's CPU stands in for the device."""

    def tensor(array):
        return torch.from_numpy(array.as_kernels_see_it())

    def start(self, device):
        self.torch, self.device, self.card = torch, "cpu", "simulated"

    monkeypatch.setattr(_bench_device._Torch, "__init__", start)
    monkeypatch.setattr(torch, "from_dlpack", tensor)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)


@pytest.mark.parametrize(
    "machine, env",
    [
        ("torch_on_the_simulation", "ConnectFour-v0"),
        pytest.param("torch_on_the_simulation", "Catch-v0", marks=pytest.mark.slow),
        pytest.param("torch_on_the_simulation", "Pendulum-v1", marks=pytest.mark.slow),
        pytest.param("real", "Catch-v0", marks=pytest.mark.gpu),
        pytest.param("real", "ConnectFour-v0", marks=pytest.mark.gpu),
    ],
)
def test_the_benchmark_times_every_contender(request, machine, env):
    request.getfixturevalue(machine)
    arguments = ["bench", env, "--device=cuda:0", "--num-envs=16", "--seconds=0.05"]
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    rows = re.findall(r"  (\S.*?) +[\d.]+ GB/s +\d+% +([\d,]+) steps/s +([\d.]+)x", done.output)
    assert [row[0] for row in rows] == list(_bench_device._CONTENDERS)
    assert all(int(row[1].replace(",", "")) > 0 for row in rows) and rows[-1][2] == "1.00"
