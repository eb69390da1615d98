#!/usr/bin/env bash
# Builds the package with sanitizers into a virtual environment of its own, which borrows the
# packages of .venv, and runs there the tests that reach C. Workers inherit the sanitizers.
set -euo pipefail
cd "$(dirname "$0")/.."

packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

.venv/bin/python -m venv .venv-sanitize
.venv/bin/python -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' \
    > "$(packages .venv-sanitize)/borrowed.pth"
.venv-sanitize/bin/pip install --quiet --no-deps --editable . -Cbuild-dir=build/sanitize \
    -Ccmake.define.ENVSERVER_SANITIZE=ON -Ccmake.define.ENVSERVER_WERROR=ON -Cinstall.strip=false

reports=$(mktemp -d)
trap 'rm -r "$reports"' EXIT
status=0
# EnvPool's own library fails AddressSanitizer, whose overhead would also use up a tight memory budget.
# Several servers reach no C that shared memory and TCP do not.
chosen=(-m 'native and not (slow or gpu or download)' -k 'not (envpool or budget_counts_it or sharded)')
# Python frees little at exit, and tests crash their own envs on purpose.
ASAN_OPTIONS=detect_leaks=0:handle_segv=0:log_path=$reports/asan \
    UBSAN_OPTIONS=print_stacktrace=1:log_path=$reports/ubsan \
    LD_PRELOAD="$(cc -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
    .venv-sanitize/bin/python -m pytest -n 2 "${chosen[@]}" "$@" || status=$?
if [ -n "$(ls "$reports")" ]; then
    cat "$reports"/*
    exit 1
fi
exit $status
