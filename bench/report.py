"""Runs every test and benchmark that this machine allows, one at a time, and writes one report.

Names, addresses, paths and secrets are left out of the report, and nothing is sent anywhere.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import privacy
from compare import processor_name
from peers import SOURCE

PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"
LINES_OF_A_FAILURE = 80
OVER_RDMA = {"CLIQ_LINKS": "verbs"}
NCCL_OVER_THE_NETWORK = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}


@dataclass
class Step:
    name: str
    command: Sequence[str | Path | int]
    env: dict[str, str] = field(default_factory=dict)
    is_shown: bool = True  # its output goes into the report even if it passes
    proof: str = ""  # what its output must hold, to show that it took the path that it is meant to try
    kept_lines: str = ""  # only lines that match go into the report
    why_not: str = ""


@dataclass
class Outcome:
    step: Step
    verdict: str
    note: str = ""
    output: str = ""
    seconds: float = 0


@dataclass
class Machine:
    gpus: int
    ports: list[str]  # the RDMA ports that cliq can use
    has_multicast: bool

    @staticmethod
    def from_doctor(text: str) -> Machine:
        return Machine(
            len(re.findall(r"(?m)^  GPU \d+ .* multiprocessors", text)),
            re.findall(r"(?m)^  (\S+) +(?:RoCE|InfiniBand), active, GID", text),
            bool(re.search(r"(?m)^  multicast +works", text)),
        )


def execute(step: Step, limit: float) -> tuple[int | None, str]:
    """The exit status, or None at the time limit, and the output."""
    env = {name: value for name, value in {**os.environ, **step.env}.items() if name != "CI"}
    command = [str(word) for word in step.command]
    with tempfile.TemporaryFile("w+", errors="replace") as log:  # an orphan would keep a pipe open
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, start_new_session=True
        )
        try:
            status = child.wait(limit)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        log.seek(0)
        return status, log.read()


def take(step: Step, limit: float) -> Outcome:
    if step.why_not or not shutil.which(str(step.command[0])):
        return Outcome(step, SKIPPED, step.why_not or f"{Path(str(step.command[0])).name} was not found")
    start = time.monotonic()
    status, output = execute(step, limit)
    reasons = "; ".join(re.findall(r"(?m)^(?:Skipped in \S+|SKIPPED:) (.*)", output))
    if status == 77 or (status == 0 and "***Skipped" in output):
        verdict, note = SKIPPED, reasons
    elif status != 0:
        verdict, note = FAILED, f"no end after {limit:g} s" if status is None else f"exit status {status}"
    elif step.proof not in output:
        verdict, note = FAILED, f'its output lacks "{step.proof}"'
    else:
        left_out = ", ".join(dict.fromkeys(re.findall(r"(?m)^Leaving out (.*?):", output)))
        verdict, note = PASSED, reasons or (left_out and f"without {left_out}")
    lines = [line for line in output.splitlines() if re.match(step.kept_lines, line)]
    if not step.is_shown:
        lines = lines[-LINES_OF_A_FAILURE:] if verdict == FAILED else []
    return Outcome(step, verdict, note, "\n".join(lines), time.monotonic() - start)


def suites(build: Path, on_gpu: bool) -> Iterator[Step]:
    listing = subprocess.check_output(
        ["ctest", "--show-only=json-v1", "-L" if on_gpu else "-LE", "^gpu$"], cwd=build
    )
    for test in json.loads(listing)["tests"]:
        command: list[str | Path] = [SOURCE / "scripts/test", build, "-R", f"^{re.escape(test['name'])}$"]
        yield Step(f"suite {test['name']}", command, is_shown=False)


def torch_python(build: Path) -> Path | None:
    python = (build / "tests/torchrun").resolve().with_name("python3")
    return python if python.exists() else None


def comparison(options: argparse.Namespace, where: str, ranks: int) -> list[str | Path | int]:
    mpis = [word for prefix in options.mpi for word in ("--mpi", prefix)]
    choices = "--on", where, "--ranks", str(ranks), "--output", options.build / "report" / f"{where}-{ranks}"
    return [
        torch_python(options.build) or sys.executable,
        SOURCE / "bench/compare.py",
        "--build",
        options.build,
        *mpis,
        *choices,
    ]


def from_python(build: Path, device: str) -> Step:
    python = torch_python(build)
    return Step(
        f"bench PyTorch, {device}",
        [python or "", SOURCE / "bench/pytorch.py", "--device", device],
        {"PYTHONPATH": str(build / "python")},
        why_not="" if python else "PyTorch's torchrun is not on the PATH",
    )


def gpu_steps(options: argparse.Namespace, machine: Machine) -> Iterator[Step]:
    """The suites and the benchmark give rank r the GPU r modulo their number."""
    cliq = options.build / "bin/cliq"
    everyone = max(machine.gpus, 2)
    yield Step("GPU driver", ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"])
    yield Step("GPU topology", ["nvidia-smi", "topo", "-m"])
    yield from suites(options.build, on_gpu=True)
    for ranks in sorted({2, min(4, everyone), everyone}):
        yield Step(f"bench GPU, {ranks} ranks", comparison(options, "gpu", ranks))
    if machine.gpus > 1:
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        yield Step(
            "bench GPU, 2 ranks on one", comparison(options, "gpu", 2), {"CUDA_VISIBLE_DEVICES": first}
        )
    for use in ("off", "on", "reduce") if machine.has_multicast else ():
        command = [cliq, "bench", "--on", "gpu", "-n", everyone]
        yield Step(f"bench GPU, multicast {use}", command, {"CLIQ_MULTICAST": use})
    yield from_python(options.build, "cuda")


def rdma_steps(options: argparse.Namespace, machine: Machine) -> Iterator[Step]:
    """Ranks of this host are held to verbs, so all their data goes through its cards."""
    bench = [options.build / "bin/cliq", "bench", "--on", "host"]
    for port in machine.ports:
        env = {**OVER_RDMA, "CLIQ_RDMA_PORTS": f"={port}", "CLIQ_VERBOSE": "on"}
        yield Step(
            f"RDMA port {port}", [*bench, "--sizes", "8,16K,1M", "--rounds", 3], env, proof="queue pairs"
        )
    names = ["network", "message", "one_sided"]
    names += ["gpu_collective", "gpu_message", "gpu_one_sided"] if machine.gpus else []
    for name in names:
        yield Step(f"RDMA suite {name}", [options.build / f"tests/{name}_test"], OVER_RDMA, is_shown=False)
    if len(machine.ports) > 1:
        env = {**OVER_RDMA, "CLIQ_RDMA_PORTS": "=" + ",".join(machine.ports)}
        yield Step(
            "RDMA suite one_sided, striped", [options.build / "tests/one_sided_test"], env, is_shown=False
        )
    yield Step("RDMA bench host", [*bench, "--collectives", "all"], OVER_RDMA)
    if machine.gpus:
        yield Step("RDMA bench GPU", comparison(options, "gpu", 2), {**OVER_RDMA, **NCCL_OVER_THE_NETWORK})


def host_steps(options: argparse.Namespace) -> Iterator[Step]:
    for ranks in sorted({2, min(max(len(os.sched_getaffinity(0)) // 2, 2), 8)}):
        yield Step(f"bench host, {ranks} ranks", comparison(options, "host", ranks))
    yield Step("bench TCP", comparison(options, "tcp", 2))
    yield Step("bench recovery", [options.build / "tests/recovery_bench"])
    yield from_python(options.build, "cpu")
    yield from suites(options.build, on_gpu=False)


def plan(options: argparse.Namespace, machine: Machine) -> Iterator[Step]:
    """What only this machine can show comes first, in case the run is cut short."""
    yield from gpu_steps(options, machine) if machine.gpus else [Step("GPU", [], why_not="there is none")]
    yield from (
        rdma_steps(options, machine) if machine.ports else [Step("RDMA", [], why_not="no port is active")]
    )
    command = [*shlex.split(options.launcher), options.build / "bin/cliq", "bench", "--join", "--on", "host"]
    yield Step(
        "bench on several hosts",
        [*command, "--collectives", "all"],
        # A launcher's own lines name other hosts.
        kept_lines=r"cliq|$|\w+, host| +(size|\d+ (B|KiB|MiB)) ",
        why_not="" if options.launcher else "no --launcher was given",
    )
    yield from host_steps(options)


def describe_machine(machine: Machine) -> str:
    git = shutil.which("git") and subprocess.run(
        ["git", "-C", SOURCE, "describe", "--always", "--dirty", "--exclude=*"],
        capture_output=True,
        text=True,
    )
    return (
        f"Commit {(git and git.stdout.strip()) or 'unknown'}; {processor_name()}; "
        f"Linux {platform.release().partition('-')[0]}; {' '.join(platform.libc_ver())}; "
        f"GPUs: {machine.gpus}; active RDMA ports: {len(machine.ports)}."
    )


def render(heading: str, outcomes: Sequence[Outcome], planned: int) -> str:
    counts = Counter(outcome.verdict for outcome in outcomes)
    totals = ", ".join(f"{counts[verdict]} {verdict}" for verdict in (PASSED, FAILED, SKIPPED))
    lines = ["# cliq report", "", heading, "", f"Of {planned} steps, {totals}.", ""]
    lines += ["| Step | Result | Seconds | Note |", "|---|---|---|---|"]
    lines += [
        f"| {each.step.name} | {each.verdict} | {each.seconds:.0f} | {each.note} |" for each in outcomes
    ]
    for outcome in outcomes:
        if outcome.output:
            lines += ["", f"## {outcome.step.name}", "", "```", outcome.output, "```"]
    return privacy.scrub("\n".join([*lines, ""]), SOURCE, privacy.own_names())


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=lambda path: Path(path).absolute(), default="build")
    parser.add_argument("--output", type=Path, help="by default report.md in the build")
    parser.add_argument("--mpi", action="append", default=[], help="the prefix of an MPI")
    parser.add_argument("--launcher", default="", help='for several hosts, such as "mpirun --host a,b"')
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for the names of steps")
    parser.add_argument("--limit", type=float, default=1800, help="seconds that a step may take")
    parser.add_argument("--list", action="store_true", help="only print the steps")
    options = parser.parse_args()
    if not (options.build / "bin/cliq").exists():
        parser.error(f"{options.build} has no build; use `make report`")
    return options


def main() -> None:
    options = read_options()
    most_locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most_locked, most_locked))
    outcomes = [take(Step("cliq doctor", [options.build / "bin/cliq", "doctor"]), options.limit)]
    machine = Machine.from_doctor(outcomes[0].output)
    steps = [step for step in plan(options, machine) if options.only.search(step.name)]
    if options.list:
        for step in steps:
            words = [*map("=".join, step.env.items()), *map(str, step.command)]
            print(f"{step.name}: {step.why_not or shlex.join(words)}")
        return

    heading = describe_machine(machine)
    output = options.output or options.build / "report.md"
    output.write_text(render(heading, outcomes, len(steps) + 1), encoding="utf-8")
    for number, step in enumerate(steps, 1):
        print(f"{number}/{len(steps)} {step.name}: ", end="", flush=True)
        outcomes.append(take(step, options.limit))
        print(outcomes[-1].verdict, outcomes[-1].note, flush=True)
        output.write_text(render(heading, outcomes, len(steps) + 1), encoding="utf-8")
    print(f"The report is {output}. Please read it before you send it.")
    sys.exit(any(outcome.verdict == FAILED for outcome in outcomes))


if __name__ == "__main__":
    main()
