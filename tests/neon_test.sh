#!/bin/sh
# usage: neon_test.sh SOURCE BUILD
# Builds the library for AArch64, and runs the reduction suite in an emulator.
set -e
cmake -S "$1" -B "$2" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCLIQ_CUDA=OFF \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_EXE_LINKER_FLAGS=-static >/dev/null
cmake --build "$2" -j "$(nproc)" --target reduce_test >/dev/null 2>"$2/warnings.txt" || { cat "$2/warnings.txt"; exit 1; }
qemu-aarch64 "$2/tests/reduce_test" >"$2/output.txt" || { cat "$2/output.txt"; exit 1; }
cat "$2/output.txt"
grep -q 'checking neon' "$2/output.txt"
