"""A Slurm cluster of one node, on loopback, with a key of its own, in a temporary folder."""

import contextlib
import getpass
import os
import subprocess
import tempfile
from pathlib import Path

from support.commands import run, wait_until
from support.isolation import free_ports

CONFIGURATION = """
ClusterName=cliq
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
DebugFlags=NO_CONF_HASH
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
TmpFS={folder}
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
LaunchParameters=use_interactive_step
InteractiveStepOptions="--interactive --preserve-env /bin/sh"
KillWait=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=ALL Default=YES State=UP
"""
DAEMONS_ONLY = "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny\n"


@contextlib.contextmanager
def daemon(log, *command):
    with log.open("a") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def cluster():
    """While it lasts, Slurm's commands in this process's children use the cluster."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cliq-slurm-")))
        log = folder / "log"
        user = getpass.getuser()
        configuration = CONFIGURATION.format(ports=free_ports(2), user=user, folder=folder)
        (folder / "slurm.conf").write_text(configuration)
        (folder / "daemons.conf").write_text(configuration + DAEMONS_ONLY)
        shim = folder / "localhost.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("localhost.c")], check=True
        )
        on_loopback = ("env", f"LD_PRELOAD={shim}", f"SLURM_CONF={folder}/daemons.conf")
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        munged = ("/usr/sbin/munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        stack.enter_context(daemon(log, *munged))
        assert wait_until((folder / "munge.socket").exists), log.read_text()
        stack.enter_context(daemon(log, *on_loopback, "/usr/sbin/slurmctld", "-D"))
        stack.enter_context(daemon(log, *on_loopback, "/usr/sbin/slurmd", "-D"))
        assert wait_until(lambda: run("sinfo", "-h", "-o%t").stdout == "idle\n", 60), log.read_text()
        try:
            yield
        finally:
            run("scancel", "--user", user)
            wait_until(lambda: not run("squeue", "-h").stdout)
