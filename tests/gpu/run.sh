#!/usr/bin/env bash
# The tests and the benchmark that need a CUDA device. It uses no network, and a failure stops nothing.
#
#   tests/gpu/run.sh [STAGE...]     by default: build core alone bench
#
#   build     Builds this checkout for the stages that follow. Without it they use the installed envserver.
#   core      The tests that can share the device.
#   alone     Those that fill or time it, one at a time.
#   bench     envserver bench --device, on pixels and on a small env.
#   contract  The pool's contract tests, with each way of staging.
#   long      100,000 batches, against a host pool's.
#
# $PYTHON (python3) needs CuPy, torch, hypothesis, psutil, and pytest with xdist and timeout; to build,
# also pip, scikit-build-core, nanobind, CMake and a compiler. $WHEELS may name a folder of wheels for
# whatever else it lacks. $STAGE_SECONDS (240) limits each stage, and $JOBS (6) the tests that run at once.
set -uo pipefail
shopt -s nullglob
python=$(command -v "${PYTHON:-python3}") || exit
python=$(realpath --no-symlinks "$python")
wheels=()
[ -z "${WHEELS:-}" ] || wheels=("$(realpath "$WHEELS")"/*.whl)
checkout=$(realpath "$(dirname "$0")/../..")

# In the checkout, the unbuilt package would hide the installed one.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r "$checkout"/{tests,examples,docs,*.md,pyproject.toml} "$scratch"
cd "$scratch" || exit
export PYTHONPATH=$scratch/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1

limited() { timeout --signal=INT --kill-after=15 "${STAGE_SECONDS:-240}" "$python" -m "$@"; }
tests() { limited pytest -q -rfEs --tb=short --durations=5 --continue-on-collection-errors "$@"; }
together() { tests -n "${JOBS:-6}" --dist=worksteal "$@"; }

stage() {
    case $1 in
    build)
        limited pip install --quiet --no-index --no-deps --no-build-isolation --target site \
            --config-settings=build-dir=build/gpu "${wheels[@]}" "$checkout" &&
            limited envserver bench CartPole-v1 --num-envs 8 --seconds 0.01 >/dev/null
        ;;
    core) together --timeout=100 -m 'gpu and not slow and not alone' tests/gpu tests/test_docs.py ;;
    alone) # Streams that share one of the device's queues, 8 by default, can wait for each other.
        CUDA_DEVICE_MAX_CONNECTIONS=32 tests --timeout=100 -m 'gpu and alone' tests/gpu
        ;;
    bench)
        local env status=0
        for env in Catch-v0 CartPole-v1; do
            limited envserver bench "$env" --device cuda:0 --seconds 1 || status=1
        done
        return $status
        ;;
    contract) together -m gpu tests/gpu/test_pool_contract.py ;;
    long) tests -m 'gpu and slow' tests/gpu/test_ordering.py ;;
    *) echo "there is no stage $1" && return 2 ;;
    esac
}

[ $# -gt 0 ] || set -- build core alone bench
summary=() failed=0
for name; do
    echo "==== $name"
    start=$SECONDS outcome=passed
    stage "$name" || { outcome="FAILED (status $?)" failed=1; }
    summary+=("$name: $outcome in $((SECONDS - start)) s")
    [ "$name $failed" != "build 1" ] || break
done
printf '==== %s\n' "${summary[@]}"
exit $failed
