"""The speeds that cliq is meant to reach, for f32 sums."""

from __future__ import annotations

KIB = 1 << 10
MIB = 1 << 20
START_UP_MS = 20
BARE = "bare"  # the peer that shows what the hardware allows

LEVEL = 0.9  # for the other collectives with 2 ranks: as fast as the best MPI, within 10%

# For all-reduce with 2 ranks. Each list gives (up to this size, the target).
SPEEDUP = {
    "host-private": [(KIB, 1.5), (4 * MIB, 2.0), (64 * MIB, 1.5)],
    "host-window": [(KIB, 1.5), (16 * KIB, 2.0), (4 * MIB, 3.0), (64 * MIB, 2.0)],
    "tcp-loopback": [(16 * KIB, LEVEL), (256 * KIB - 1, 1.0), (64 * MIB, 1.3)],
    "gpu-plain-back-to-back": [(256 * KIB, 4.0), (64 * MIB, 30.0)],
    "gpu-plain-kernel-between": [(256 * KIB, 1.2), (4 * MIB, 5.0), (64 * MIB, 15.0)],
    "gpu-threads-rmsnorm": [(512 * KIB, 1.3)],
}
MICROSECONDS = {
    "gpu-back-to-back": [(256 * KIB, 18.0)],
    "gpu-kernel-between": [(4 * MIB, 320.0)],
    "gpu-threads-graph": [(4 * KIB, 4.0)],
}
SHARE_OF_COPY_AT_256_MIB = {
    "gpu-back-to-back": 0.85,
    "gpu-plain-back-to-back": 0.80,
    "gpu-threads-graph": 0.80,
}


def look_up(steps: list[tuple[int, float]], size: int) -> float | None:
    return next((target for most, target in steps if size <= most), None)


def verdict(target: str, is_met: bool) -> str:
    return f"{target} {'met' if is_met else 'MISSED'}"


def judge(
    collective: str,
    scenario: str,
    size: int,
    ranks: int,
    time: float | None,
    share: float | None,
    speedup: float | None,
) -> str:
    """Names the target for a row and says whether it was met; empty if the row has none."""
    if ranks != 2 or collective != "allreduce":
        least_share = LEVEL if ranks == 2 else 1.0
        return verdict(f"{least_share:g}x", speedup >= least_share) if speedup else ""
    if speedup and (least := look_up(SPEEDUP.get(scenario, []), size)):
        return verdict(f"{least:g}x", speedup >= least)
    if time and (most := look_up(MICROSECONDS.get(scenario, []), size)):
        return verdict(f"{most:g} us", time <= most)
    if share and size == 256 * MIB and (least := SHARE_OF_COPY_AT_256_MIB.get(scenario)):
        return verdict(f"{least:.0%}", share >= least)
    return ""


def judge_beside_bare(time: float, bare_time: float) -> str:
    return verdict("15% or 40 ns", time <= max(1.15 * bare_time, bare_time + 0.04))


def out_of_order(times: dict[int, float]) -> list[tuple[int, int]]:
    """The sizes that take over 10% longer than a larger one, each with the quickest of those."""
    quickest = {
        size: min((other for other in times if other >= size), key=times.__getitem__) for size in times
    }
    return [(size, other) for size, other in quickest.items() if times[size] > 1.1 * times[other]]
