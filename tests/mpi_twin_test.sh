#!/bin/sh
# usage: mpi_twin_test.sh SOURCE BUILD
# Builds mpi_twin.c with Open MPI, and runs it on 1 to 9 ranks.
set -e
mpicc.openmpi -std=c11 -D_GNU_SOURCE -O1 -ffp-contract=off -I"$1/include" -I"$1/tests" -o "$2/tests/mpi_twin" \
    "$1/tests/mpi_twin.c" "$1/tests/support/program.c" "$1/tests/support/reference.c" \
    "$1/tests/support/harness.c" "$2/lib/libcliq.a" -lm
for ranks in 1 2 3 4 5 6 7 8 9; do
    CLIQ_TIMEOUT=60 mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader \
        --mca pml ob1 --mca mpi_yield_when_idle 1 -n $ranks "$2/tests/mpi_twin"
    echo "the same results on $ranks ranks"
done
