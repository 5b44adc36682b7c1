/* The reuse of slots in src/boot/meet.h: a rank reads what each peer wrote for this very meeting, and nobody waits
 * for ever. Stamps are released and acquired, so sequential consistency stands for the real ordering. */
#define STEPS 4

#ifdef BROKEN /* one slot for each rank */
#define turn(rank, step) (rank)
#else
#define turn(rank, step) (N == 2 -> ((rank) + (step)) % 2 : 2 * (rank) + (step) % 2)
#endif

byte stamp[2 * N], packet[2 * N];

active [N] proctype rank() {
    byte step, peer;
    for (step : 1 .. STEPS) {
        packet[turn(_pid, step)] = step * N + _pid;
        stamp[turn(_pid, step)] = step;
        for (peer : 0 .. N - 1) {
            peer == _pid || stamp[turn(peer, step)] == step
        }
        for (peer : 0 .. N - 1) {
            assert(peer == _pid || packet[turn(peer, step)] == step * N + peer)
        }
    }
}
