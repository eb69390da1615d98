"""`envserver new`, `envserver build`, and the cache behind open("my_env.c")."""

import codecs
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

from envserver import InvalidRequest
from envserver.cli.main import app
from envserver.toolchain import compiler
from tests.support import trajectory

TALLY = Path(__file__).parents[1] / "pufferlib" / "envs" / "tally" / "binding.c"
PAYING = """
#include "envserver.h"
#include "pay.h"
static void reset(es_env *env) { (void)env; }
void step(es_env *env) { env->reward[0] = PAY; } /* glibc too has a `step`. */
ES_EXPORT(.name = "paying", .spec = {.obs = {{"obs"}}, .actions = {.n = 1}},
          .reset = reset, .step = step);
"""


def run(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def pay_of(client, env):
    with client.open(env, workers=1) as pool:
        pool.reset()
        return pool.step([0]).reward[0]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, embedded):
    (directory := tmp_path / "my envs").mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("paying.c").write_text(PAYING)


def test_a_new_env_is_short_builds_without_a_warning_and_survives_windows(embedded):
    run("new", "walk")
    source = Path("walk.c").read_bytes()
    assert len(source.splitlines()) < 60
    assert run("build", "walk.c", "--flag=-Wextra") == "Built walk.so\n"
    Path("-saved.c").write_bytes(codecs.BOM_UTF8 + source.replace(b"\n", b"\r\n"))
    with embedded.open("walk.so", 4) as built, embedded.open("-saved.c", 4) as saved:
        assert built.plan.spec.name == "walk"
        assert trajectory(built, 50) == trajectory(saved, 50)
    Path("walk.c").write_text(source.decode(), "utf-16")
    with pytest.raises(InvalidRequest, match="save it as UTF-8"):
        embedded.open("walk.c")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new", "paying"], "exists already"),
        (["new", 'a"b'], "cannot name an env"),
        (["new", "nowhere/walk"], "could not be written"),
        (["build", "paying.c", "-o", "paying.c"], "must be a new or earlier-built .so file"),
    ],
)
def test_no_source_is_overwritten_and_no_bad_name_taken(arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        run(*arguments)
    assert Path("paying.c").read_text() == PAYING


def test_more_sources_headers_macros_and_libraries_are_built_in(embedded):
    for directory in ("include", "lib"):
        Path(directory).mkdir()
    Path("include/pay.h").write_text("int tens(void), ones(void);\n#define PAY tens() + ones()\n")
    Path("tens.c").write_text("int tens(void) { return TENS; }\n")
    Path("ones.c").write_text("int ones(void) { return 2; }\n")
    subprocess.run(["cc", "-shared", "-fPIC", "ones.c", "-o", "lib/libones.so"], check=True)
    command = ["build", "paying.c", "tens.c", "-I", "include", "-DTENS=40", "-o", "out/env.so"]
    run(*command, "-L", "lib", "-lones")
    with pytest.raises(InvalidRequest, match=r"undefined reference to .ones"):
        run(*command)
    assert [path.name for path in Path("out").iterdir()] == ["env.so"]
    assert pay_of(embedded, "out/env.so") == 42


def test_compiler_errors_arrive_whole(embedded):
    Path("pay.h").write_text("".join(f"int a{i} = missing{i};\n" for i in range(100)))
    with pytest.raises(InvalidRequest, match=r"(?s)pay\.h:1:.*missing0.*pay\.h:100:.*missing99"):
        embedded.open("paying.c")


def test_the_cache_follows_headers_and_the_compiler(embedded, monkeypatch):
    Path("pay.h").write_text("#define PAY sizeof __TIME__\n")
    first = compiler.cached_library(Path("paying.c"))
    inode = first.stat().st_ino
    assert compiler.cached_library(Path("paying.c")).stat().st_ino == inode
    Path("pay.h").write_text("#define PAY (char)200\n")
    monkeypatch.setenv("CC", "cc -fsigned-char")
    assert pay_of(embedded, "paying.c") == -56
    monkeypatch.setenv("CC", "cc -funsigned-char")
    assert pay_of(embedded, "paying.c") == 200
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(InvalidRequest, match="install a C compiler"):
        embedded.open("paying.c")


def test_builds_at_the_same_time_agree(embedded):
    Path("pay.h").write_text("#define PAY 3\n")
    with ThreadPoolExecutor(4) as threads:
        (library,) = set(threads.map(compiler.cached_library, [Path("paying.c")] * 4))
    assert list(library.parent.iterdir()) == [library]
    assert pay_of(embedded, library) == 3


def test_an_edit_during_a_build_poisons_no_entry(embedded, monkeypatch):
    Path("pay.h").write_text("#define PAY 1\n")
    Path("editing").write_text(
        'case "$*" in *-shared*) test -e edited || echo "#define PAY 2" > pay.h; touch edited\n'
        'esac; exec cc "$@"\n'
    )
    monkeypatch.setenv("CC", "sh editing")
    assert pay_of(embedded, "paying.c") == 2
    Path("pay.h").write_text("#define PAY 1\n")
    assert pay_of(embedded, "paying.c") == 1


def test_a_binding_gets_our_host_header_and_raylibs_colours(embedded):
    Path("theirs").mkdir()
    Path("theirs/env_binding.h").write_text("#error PufferLib's own\n")
    painted = TALLY.read_text().replace("= env->tick = 0;", "= RED.g; env->tick = 0;")
    Path("binding.c").write_text(f'#include "raylib.h"\n{painted}')
    run("build", "binding.c", "-I", "theirs", "-o", "env.so")
    options = {"observation_shape": 5, "actions": 3, "length": 4}
    with embedded.open("env.so", 1, options=options) as pool:
        assert pool.reset().obs[0, 0] == 41


@pytest.mark.parametrize("library", [["libraylib.a"], ["-L.", "-lraylib"]])
def test_the_real_raylib_is_never_called_through_the_stand_ins(library):
    Path("libraylib.a").write_text("!<arch>\n")
    Path("binding.c").write_text(f"#include <raylib.h>\n{TALLY.read_text()}")
    installed = subprocess.run(["cc", "-E", "-"], input=b"#include <raylib.h>", capture_output=True)
    if installed.returncode:
        with pytest.raises(InvalidRequest, match=r"its own raylib\.h is needed"):
            run("build", "binding.c", *library)
    Path("raylib.h").write_text("#include <stdlib.h>\n")
    run("build", "binding.c", *library, "-I.")
