"""Measures cliq beside every peer that can be found, and prints the ratios and the targets.

An MPI or NCCL runs in the same processes as cliq, and the two take turns round by round. Gloo needs Python,
so it takes turns with cliq pass by pass.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import chart
import peers
from chart import size_text
from targets import BARE, START_UP_MS, judge, judge_beside_bare, out_of_order

Report = dict[str, Any]
HOST_SIZES = "8,1K,16K,256K,4M,64M"
GPU_SIZES = "1K,4K,256K,4M,64M,256M"
BARE_SIZES = {"host": "8,64,256,1K,4K,8K,16K,64K,256K,1M,4M,64M", "gpu": GPU_SIZES}


@dataclass
class Row:
    """One collective, scenario and size, over all passes."""

    cliq: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    peer_us: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    speedup: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def figure(self, name: str) -> float | None:
        return statistics.median(self.cliq[name]) if self.cliq.get(name) else None

    def least_speedup(self) -> float | None:
        return min((statistics.median(values) for values in self.speedup.values()), default=None)


class Results:
    def __init__(self) -> None:
        self.tables: dict[tuple[str, str], dict[int, Row]] = defaultdict(lambda: defaultdict(Row))
        self.start_up_ms: list[float] = []
        self.gpu: str | None = None

    def add(self, report: Report) -> None:
        self.gpu = report.get("gpu") or self.gpu
        peer = " ".join((report["peer"] or "").replace("Version:", "").replace("'", "").split())
        for entry in report["rows"]:
            row = self.tables[entry["collective"], entry["scenario"]][entry["bytes"]]
            for name in ("median_us", "crossing_ns", "copy_gb_per_s", "share_of_copy"):
                if name in entry:
                    row.cliq[name].append(entry[name])
            if "peer_median_us" in entry:
                rival = "unfused" if entry["scenario"] == "gpu-threads-rmsnorm" else peer
                row.peer_us[rival].append(entry["peer_median_us"])
                row.speedup[rival].append(
                    entry.get("speedup") or entry["peer_median_us"] / row.cliq["median_us"][-1]
                )


def run_json(command: list[str], env: dict[str, str] | None = None) -> Report:
    output = subprocess.run(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, text=True, env=env)
    if output.returncode != 0:
        sys.exit(f"This failed: {' '.join(command)}")
    report: Report = json.JSONDecoder().raw_decode(output.stdout, output.stdout.index("{"))[0]
    return report


class Runner:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.cliq = str(options.build / "bin" / "cliq")

    def bench(self, where: str, sizes: str, peer: peers.Peer | None = None) -> Report:
        options = self.options
        command = [
            self.cliq,
            "bench",
            "--json",
            "--on",
            "host" if where == "tcp" else where,
            "--sizes",
            sizes,
            "--rounds",
            str(options.rounds),
            "--late",
            str(options.late),
        ]
        command += ["--collectives", options.collectives if where == "host" else "allreduce"]
        if peer:
            command += ["--peer", str(peer.plugin.absolute())]
        if peer and peer.launcher:
            return run_json([*peer.launcher, *command, "--join"])
        return run_json([*command, "-n", str(options.ranks)])

    def tcp(self, peer: peers.Peer) -> Report:
        report = self.bench("tcp", self.options.sizes or HOST_SIZES, peer)
        private = [row for row in report["rows"] if row["scenario"] == "host-private"]
        return {**report, "rows": [{**row, "scenario": "tcp-loopback"} for row in private]}

    def gloo(self, sizes: list[int]) -> Report:
        with tempfile.TemporaryDirectory() as folder:
            script = [sys.executable, str(Path(__file__).with_name("gloo_peer.py")), f"{folder}/store"]
            ranks = [self.cliq, "run", "-n", str(self.options.ranks)]
            threads = str(max(len(os.sched_getaffinity(0)) // self.options.ranks, 1))
            command = [*ranks, *script, str(self.options.rounds), *map(str, sizes)]
            return run_json(command, {"OMP_NUM_THREADS": threads, **os.environ})


def or_alone(found: list[peers.Peer]) -> list[peers.Peer | None]:
    return [*found] if found else [None]


def measure_bare(options: argparse.Namespace) -> Results:
    runner = Runner(options)
    results = Results()
    has_gpu = options.on == "all" and runner.bench("all", "8")["gpu"]
    for where in ("host", "gpu") if has_gpu else ("host" if options.on == "all" else options.on,):
        for peer in peers.find_bare(where, options.build / "peers") * options.passes:
            report = runner.bench(where, options.sizes or BARE_SIZES[where], peer)
            rows = [
                row for row in report["rows"] if "peer_median_us" in row and "threads" not in row["scenario"]
            ]
            results.add({**report, "rows": rows})
    return results


def measure(options: argparse.Namespace) -> Results:
    runner = Runner(options)
    results = Results()
    folder = options.build / "peers"
    mpis = peers.find_mpis(options.mpi, options.ranks, folder)
    if not mpis:
        peers.skip("MPI", "none was found; name one with `make bench MPI=PREFIX`")
    gpu = options.on in ("all", "gpu") and runner.bench("all", "8")["gpu"]
    if options.on == "gpu" and not gpu:
        sys.exit("No GPU was found")
    gpu_peers = [*mpis, *peers.find_nccl(folder)] if gpu else []
    has_gloo = gpu and peers.has_gloo()
    if gpu:
        print(f"GPU: {gpu}. An MPI is staged through pinned host memory.")

    for number in range(options.passes):
        print(f"Pass {number + 1} of {options.passes}", file=sys.stderr)
        if options.on in ("all", "host"):
            results.start_up_ms.append(runner.bench("host", "8")["start_up_ms"])
            for peer in or_alone(mpis):
                results.add(runner.bench("host", options.sizes or HOST_SIZES, peer))
        if options.on in ("all", "tcp"):
            for tcp_peer in filter(None, map(peers.over_tcp, mpis)):
                results.add(runner.tcp(tcp_peer))
        if gpu:
            for peer in or_alone(gpu_peers):
                results.add(runner.bench("gpu", options.sizes or GPU_SIZES, peer))
        if has_gloo:
            results.add(runner.gloo(list(results.tables["allreduce", "gpu-back-to-back"])))
    return results


def cells(
    collective: str, scenario: str, size: int, row: Row, ranks: int, has_targets: bool
) -> dict[str, str]:
    time, share, least = row.figure("median_us"), row.figure("share_of_copy"), row.least_speedup()
    line = {"size": size_text(size), "cliq us": f"{time:.2f}"}
    if crossings := row.cliq.get("crossing_ns"):
        line["line ns"] = f"{min(crossings):.0f}-{max(crossings):.0f}"
    if share is not None:
        line[f"of {row.figure('copy_gb_per_s'):.0f} GB/s copy"] = f"{share:.0%}"
    for peer, times in row.peer_us.items():
        line[f"{peer} us"] = f"{statistics.median(times):.2f} ({statistics.median(row.speedup[peer]):.1f}x)"
    if time and least and BARE in row.peer_us:
        line["over"] = f"{1 / least - 1:+.0%}"
        return {**line, "target": judge_beside_bare(time, time * least)}
    if least is not None:
        line["vs fastest"] = f"{least:.2f}x"
    if has_targets:
        line["target"] = judge(collective, scenario, size, ranks, time, share, least)
    return line


def print_results(results: Results, ranks: int, has_targets: bool) -> None:
    for (collective, scenario), rows in results.tables.items():
        lines = [cells(collective, scenario, size, row, ranks, has_targets) for size, row in rows.items()]
        widths = {key: max(len(key), *(len(line.get(key, "")) for line in lines)) for key in lines[0]}
        print(f"\n{collective}, {scenario}, {ranks} ranks")
        for line in [{key: key for key in widths}, *lines]:
            print("  ".join(line.get(key, "").rjust(width) for key, width in widths.items()).rstrip())
        speedups = [speedup for row in rows.values() if (speedup := row.least_speedup())]
        if len(speedups) > 1:
            print(f"geometric mean against the fastest peer: {statistics.geometric_mean(speedups):.2f}x")
        times = {size: time for size, row in rows.items() if (time := row.figure("median_us"))}
        for smaller, larger in out_of_order(times):
            print(f"MISSED: {size_text(smaller)} takes over 10% longer than {size_text(larger)}")
    if results.start_up_ms:
        start_up = statistics.median(results.start_up_ms)
        print(f"\nstart to first all-reduce: {start_up:.1f} ms (target {START_UP_MS})")


def processor_name() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        re.sub(r"\(R\)|\(TM\)| CPU| \d+-Core| Processor| @.*", "", found[1]) if found else platform.machine()
    )


def save(results: Results, ranks: int, folder: Path) -> None:
    rows = [
        {
            "collective": collective,
            "scenario": scenario,
            "bytes": size,
            "median_us": row.figure("median_us"),
            "peers_us": {peer: statistics.median(times) for peer, times in row.peer_us.items()},
            "least_speedup": row.least_speedup(),
        }
        for (collective, scenario), table in results.tables.items()
        for size, row in table.items()
    ]
    run = {"ranks": ranks, "processor": processor_name(), "gpu": results.gpu, "rows": rows}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "bench.json").write_text(json.dumps(run, indent=1))
    if panels := chart.find_panels([run]):
        (folder / "chart.svg").write_text(chart.draw(panels), encoding="utf-8")
        print(f"\nThe chart is {folder / 'chart.svg'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--mpi", type=Path, action="append", default=[], help="the prefix of an MPI")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--on", choices=("all", "host", "tcp", "gpu"), default="all")
    parser.add_argument("--collectives", default="all", help="as for `cliq bench`")
    parser.add_argument("--sizes", help="as for `cliq bench`")
    parser.add_argument("--late", type=int, default=0, help="as for `cliq bench`")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets in a pass")
    parser.add_argument("--passes", type=int, default=3, help="times that each program is started")
    parser.add_argument(
        "--output", type=Path, help="the folder for bench.json and chart.svg; by default the build"
    )
    parser.add_argument("--bare", action="store_true", help="compare with an all-reduce that checks nothing")
    options = parser.parse_args()
    if options.bare and (options.ranks != 2 or options.on == "tcp"):
        parser.error("--bare runs between two ranks that share memory")
    if options.bare:
        options.collectives = "allreduce"
        print_results(measure_bare(options), options.ranks, has_targets=True)
        return
    results = measure(options)
    print_results(results, options.ranks, has_targets=not options.late)
    save(results, options.ranks, options.output or options.build)


if __name__ == "__main__":
    main()
