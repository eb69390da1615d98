"""Connects a worker's runner to the replay that its pool feeds."""

import mmap

from envserver._native.replay import Recorder
from envserver._native.runner import Runner
from envserver.protocol.replay_spec import Contents
from envserver.replay import rows
from envserver.shm.layout import Layout


class Recording:
    """It starts switched off, and must outlive the runner's use of it."""

    def __init__(
        self, runner: Runner, layout: Layout, slot: int, memory: mmap.mmap, contents: Contents
    ) -> None:
        assert contents.schema
        spec = layout.plan.spec
        self._runner = runner
        self._on = False
        self._recorder = Recorder(
            rows.open_store(memory, contents),
            contents.parameters.n_step,
            contents.parameters.gamma,
            spec.seats,
            rows.leaf_offsets(spec.observation),
            spec.observation.nbytes,
            contents.schema.action.nbytes,
            layout.mask_size,
            [run.count for run in layout.runs_of(slot)],
        )

    def switch(self, on: bool) -> None:
        """Switching off stores the open windows, as a truncation does."""
        if on != self._on:
            self._runner.set_recorder(self._recorder.capsule if on else None)
            self._on = on
