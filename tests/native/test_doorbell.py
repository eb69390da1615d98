"""The doorbell loses no wake-up under injected delays, and the test would notice if it did."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent
RUNTIME = HERE.parents[1] / "native" / "runtime"

EXCHANGE = "uint32_t before = __atomic_exchange_n(bell, count << 1, __ATOMIC_RELEASE);"
READ_THEN_WRITE = (
    "uint32_t before = listen(bell); ES_RACE_WINDOW();"
    "__atomic_store_n(bell, count << 1, __ATOMIC_RELEASE);"
)


def race(directory, source, rounds):
    (directory / "doorbell.c").write_text(source)
    program = directory / "race"
    flags = [
        "-O2",
        "-Wall",
        "-Werror",
        f"-I{RUNTIME}",
        f'-DDOORBELL_SOURCE="{directory}/doorbell.c"',
    ]
    subprocess.run(["cc", *flags, HERE / "doorbell_race.c", "-o", program], check=True)
    return subprocess.run([program, str(rounds)], capture_output=True, text=True)


def test_no_wake_up_is_lost(tmp_path):
    result = race(tmp_path, (RUNTIME / "doorbell.c").read_text(), 6000)
    assert (result.returncode, result.stdout) == (0, "")


def test_a_bell_that_reads_and_then_writes_is_caught(tmp_path):
    source = (RUNTIME / "doorbell.c").read_text()
    assert EXCHANGE in source
    assert (
        "lost a wake-up" in race(tmp_path, source.replace(EXCHANGE, READ_THEN_WRITE), 6000).stdout
    )
