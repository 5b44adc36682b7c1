"""Finds the libraries that cliq is measured against, and builds their plugins for `cliq bench`."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1]
INCLUDES = [f"-I{SOURCE / 'include'}", f"-I{SOURCE / 'tools'}"]


@dataclass
class Peer:
    plugin: Path
    launcher: list[str]  # empty if `cliq bench` starts the ranks itself


def skip(what: str, why: str) -> None:
    print(f"Leaving out {what}: {why.strip()}", file=sys.stderr)


def compile_plugin(what: str, command: Sequence[str], plugin: Path, env: dict[str, str]) -> bool:
    plugin.parent.mkdir(parents=True, exist_ok=True)
    result = subprocess.run(
        [*command, *INCLUDES, "-shared", "-O2", "-o", str(plugin)], capture_output=True, text=True, env=env
    )
    if result.returncode != 0:
        skip(what, result.stderr)
    return result.returncode == 0


def mpi_compilers(prefixes: Sequence[Path]) -> list[Path]:
    """Those under the prefixes, then those on the PATH, under Debian's names too."""
    named = [prefix / "bin" / "mpicc" for prefix in prefixes]
    for compiler in named:
        if not compiler.exists():
            sys.exit(f"{compiler} does not exist; give the prefix of an MPI installation")
    on_path = [
        Path(path) for name in ("mpicc.openmpi", "mpicc.mpich", "mpicc") if (path := shutil.which(name))
    ]
    distinct: dict[Path, Path] = {}
    for compiler in named + on_path:
        distinct.setdefault(compiler.resolve(), compiler)
    return list(distinct.values())


def mpi_launcher(compiler: Path, ranks: int) -> list[str]:
    launcher = str(compiler.with_name(compiler.name.replace("mpicc", "mpiexec")))
    banner = subprocess.run([launcher, "--version"], capture_output=True, text=True).stdout
    fits = ranks <= len(os.sched_getaffinity(0))
    if "HYDRA" in banner:
        return [launcher, "-n", str(ranks), *(["-bind-to", "core"] if fits else [])]
    if "Open" in banner:
        crowded = [] if fits else ["--oversubscribe", "--bind-to", "none"]
        return [launcher, "-n", str(ranks), "--allow-run-as-root", "--mca", "btl", "^tcp", *crowded]
    return [launcher, "-n", str(ranks)]


def find_mpis(prefixes: Sequence[Path], ranks: int, folder: Path) -> list[Peer]:
    # Conda's wrappers name a compiler that is not installed with them.
    env = {"OMPI_CC": "cc", "MPICH_CC": "cc", **os.environ}
    peers = []
    for index, compiler in enumerate(mpi_compilers(prefixes)):
        plugin = folder / f"mpi-{index}.so"
        rpath = f"-Wl,-rpath,{compiler.absolute().parents[1] / 'lib'}"
        command = [str(compiler), "-fPIC", str(SOURCE / "bench" / "mpi_peer.c"), rpath]
        try:
            if compile_plugin(str(compiler), command, plugin, env):
                peers.append(Peer(plugin, mpi_launcher(compiler, ranks)))
        except FileNotFoundError as error:
            skip(str(compiler), str(error))
    return peers


def over_tcp(peer: Peer) -> Peer | None:
    """Open MPI and cliq, both held to TCP on loopback; None for another MPI."""
    if "^tcp" not in peer.launcher:
        return None
    launcher = ["tcp,self" if word == "^tcp" else word for word in peer.launcher]
    options = ["--mca", "pml", "ob1", "--mca", "btl_tcp_if_include", "lo", "-x", "CLIQ_LINKS=tcp"]
    return Peer(peer.plugin, launcher + options)


def build_peer(what: str, source: str, options: Sequence[str], folder: Path) -> list[Peer]:
    nvcc = [shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc", "-Xcompiler=-fPIC"]
    command = [
        *(nvcc if source.endswith(".cu") else ["cc", "-fPIC"]),
        str(SOURCE / "bench" / source),
        *options,
    ]
    plugin = (folder / source).with_suffix(".so")
    return [Peer(plugin, [])] if compile_plugin(what, command, plugin, dict(os.environ)) else []


def find_nccl(folder: Path) -> list[Peer]:
    return build_peer("NCCL", "nccl_peer.cu", ["-lnccl"], folder)


def find_bare(where: str, folder: Path) -> list[Peer]:
    if where == "gpu":
        return build_peer("the bare all-reduce", "bare_gpu_peer.cu", ["-arch=native", "-lcuda"], folder)
    return build_peer("the bare all-reduce", "bare_peer.c", ["-march=native"], folder)


def has_gloo() -> bool:
    found = importlib.util.find_spec("torch") is not None
    if not found:
        skip("Gloo", f"{sys.executable} has no PyTorch")
    return found
