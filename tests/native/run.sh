#!/usr/bin/env bash
# Builds and runs the native tests: handlers, planners and kernels, without XLA or Python.
set -euo pipefail
cd "$(dirname "$0")/../.."
mode=${1:-}
build=build/native/$mode
tests/native/check_includes.sh

compile() {
  local compiler=$1 flags=$2
  shift 2
  cmake -S tests/native -B "$build" --log-level=WARNING -DCMAKE_CXX_COMPILER="$compiler" \
    -DCMAKE_CXX_FLAGS="$flags" -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 "$@"
  cmake --build "$build" --parallel "$(nproc)"
}

# Runs this percentage of the seeded problems, under an emulator if one follows.
check() {
  local program=("${@:2}" "$build/native_tests")
  "${program[@]}" list |
    JAX_BLOCKED_TEST_PERCENT=$1 xargs --max-args=1 --max-procs="$(nproc)" timeout 600 "${program[@]}"
  echo "== $mode passed in $SECONDS s"
  "${program[@]}" isas
}

# Optimizing instrumented kernels would take minutes, and could only hide faults.
instrumented="-O0 -gline-tables-only -DJB_SANITIZED"
sanitizers="$instrumented -fsanitize=address,undefined -fno-sanitize-recover=all"
case $mode in
  sanitize)
    compile clang++ "$sanitizers" -DJAX_BLOCKED_PLANNER_FLAGS=-O1 \
      -DJAX_BLOCKED_SUITE_FLAGS="-O1;-fno-sanitize=all"
    check 20
    ;;
  thread)
    compile clang++ "$instrumented -fsanitize=thread"
    check 2
    ;;
  clang)
    # File by file, which shows a missing include.
    compile clang++ -O1 -DCMAKE_UNITY_BUILD=OFF -DJAX_BLOCKED_UNITY=OFF
    check 100
    ;;
  emulated)
    compile clang++ "-O1 -DJB_SANITIZED" -DJAX_BLOCKED_EMULATE=ON
    check 20
    ;;
  aarch64)
    # The kernels are optimized as in a release.
    compile aarch64-linux-gnu-g++ -O3 -DJAX_BLOCKED_PLANNER_FLAGS=-O1 -DJAX_BLOCKED_SUITE_FLAGS=-O1 \
      -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
      -DCMAKE_EXE_LINKER_FLAGS=-static
    # Clang, which a Mac has, asks more of written-out instructions.
    clang++ --target=aarch64-linux-gnu -std=c++17 -Icpp -DJB_ISA=baseline -c -o "$build/pairs.o" \
      cpp/nn/kernels/pairs.cc
    check 15 qemu-aarch64
    ;;
  fuzz)
    compile clang++ "$sanitizers -fsanitize=fuzzer-no-link" -DJAX_BLOCKED_FUZZ=ON
    mkdir -p "$build/corpus"
    sed "s/ => .*//" tests/native/corpus.txt | split --lines=1 --suffix-length=3 - "$build/corpus/kept-"
    "$build/fuzz" "$build/corpus" -max_total_time="${2:-600}" -timeout=10 -max_len=800 \
      -only_ascii=1 -artifact_prefix="$build/"
    ;;
  *)
    echo "usage: $0 sanitize | thread | clang | emulated | aarch64 | fuzz [seconds]" >&2
    exit 2
    ;;
esac
