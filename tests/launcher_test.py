"""cliq under the real launchers. Each class that has tests of its own is a suite."""

import contextlib
import os
import signal
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import slurm
from support.commands import BUILD, CLIQ, SOURCE, Case, run
from support.isolation import free_ports, isolate

ACTOR = BUILD / "tests" / "actor"
TORCHRUN = BUILD / "tests" / "torchrun"
REASON = "rank 1 aborted with code 42: out of patience"


def cliq_run(ranks, *options):
    return (CLIQ, "run", "-n", ranks, "--no-bind", *options)


def open_mpi(ranks):
    options = (
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "--mca",
        "btl",
        "^tcp,openib,ofi",
    )
    return ("mpirun.openmpi", "-n", ranks, *options, "--mca", "oob_tcp_if_include", "lo")


def hydra(ranks, *options):
    return ("mpirun.mpich", *options, "-n", ranks)


def srun(ranks, *options):
    return ("srun", "-n", ranks, *options)


def torchrun(ranks, *options):
    return (TORCHRUN, "--nproc_per_node", ranks, *(options or ["--standalone"]), "--no_python")


def at_once(*commands):
    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(lambda command: run(*command), commands))


class LauncherCase(Case):
    def check_jobs(self, output, *sizes):
        expected = [
            f"rank {r} of {n}, local rank {r}, sum {n * (n + 1) // 2}" for n in sizes for r in range(n)
        ]
        self.assertCountEqual([line for line in output.splitlines() if line.startswith("rank ")], expected)

    def forms_jobs(self, launcher, *sizes, **options):
        self.check_jobs(self.succeeds(*launcher, ACTOR, **options), *sizes)

    def spans_hosts(self, launcher, env):
        output = self.succeeds(*launcher, ACTOR, env=env)
        for rank in range(2):
            self.assertIn(f"rank {rank} of 2, local rank 0, sum 3", output)

    def refuses(self, words, *command, **options):
        result = run(*command, **options)
        self.assertNotEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertIn(words, result.stdout, result.stderr)
        self.assertNotIn("sum", result.stdout)

    def aborts(self, launcher, status=None):
        """Rank 1 of 3 aborts, and no rank ends by itself."""
        result = run(*launcher, ACTOR, 1, "abort", timeout=100)
        self.assertEqual(result.stdout.count(REASON), 2, result.stdout + result.stderr)
        self.assertNotEqual(result.returncode, 0)
        if status is not None:
            self.assertEqual(result.returncode, status, result.stderr)
        return result

    def works_with_mpi(self, compiler, launcher, *orders):
        language = ("-x", "c++", "-std=c++11", "-DOMPI_SKIP_MPICXX") if "cxx" in compiler else ("-std=c99",)
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder) / "mpi_actor"
            options = (*language, "-Wall", "-Wextra", "-Werror", "-I", SOURCE / "include")
            library = ("-L", BUILD / "lib", f"-Wl,-rpath,{BUILD / 'lib'}", "-lcliq")
            self.succeeds(compiler, *options, SOURCE / "tests/support/mpi_actor.c", *library, "-o", program)
            for order in orders:
                with self.subTest(order):
                    output = self.succeeds(*launcher, program, order)
                    self.assertEqual(output.splitlines().count("ok"), 3, output)


class EveryLauncher:
    """For a class with `launcher(ranks)`, and the status with which that reports the abort, if it can."""

    abort_status = 42

    def test_ranks_join_twice(self):
        for ranks in (1, 4):
            self.forms_jobs(self.launcher(ranks), ranks)

    def test_jobs_at_the_same_time_do_not_mix(self):
        # Ranks come at different times, so that the two set-ups overlap.
        late = ("sh", "-c", 'sleep "0.$(shuf -i 0-5 -n 1)"; exec "$0"', ACTOR)
        for ranks, result in zip((2, 3), at_once((*self.launcher(2), *late), (*self.launcher(3), *late))):
            self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
            self.check_jobs(result.stdout, ranks)

    def test_cliq_run_inside(self):
        self.forms_jobs((*self.launcher(2), *cliq_run(3)), 3, 3)

    def test_inside_cliq_run(self):
        self.forms_jobs((*cliq_run(1), *self.launcher(3)), 3)

    def test_abort(self):
        self.aborts(self.launcher(3), self.abort_status)


class EveryMpi(EveryLauncher):
    def test_with_mpi_in_c(self):
        self.works_with_mpi(f"mpicc.{self.mpi}", self.launcher(3), "mpi-first", "cliq-first", "adopt")

    def test_with_mpi_in_cpp(self):
        self.works_with_mpi(f"mpicxx.{self.mpi}", self.launcher(3), "adopt")

    def test_a_rank_that_never_comes(self):
        self.refuses(
            "did not answer in time", *self.launcher(2), ACTOR, 1, "stall", env={"CLIQ_TIMEOUT": "1"}
        )


class Plain(LauncherCase):
    """`cliq run`, no launcher, and launchers that cliq cannot use."""

    def test_alone_and_under_cliq_run(self):
        self.forms_jobs((), 1)
        self.forms_jobs(cliq_run(3), 3)
        self.forms_jobs((*cliq_run(2), *cliq_run(3)), 3, 3)

    def test_abort_under_cliq_run(self):
        for options in ((), ("--keep-going",)):
            result = self.aborts(cliq_run(3, "--grace", "1s", *options), 42)
            self.assertIn("rank 1 aborted the job with code 42", result.stderr)

    def test_an_abort_never_reads_as_success(self):
        for ranks in (1, 3):
            self.fails(
                1, "rank 0 aborted the job with code 256", *cliq_run(ranks), ACTOR, 0, "abort-with-256"
            )

    def test_abort_without_a_launcher_tells_the_parent(self):
        result = run("sh", "-c", '"$0" 0 abort-with-256; echo survived', ACTOR)
        self.assertEqual((result.returncode, result.stdout), (-signal.SIGTERM, ""))

    def test_unusable_launchers_are_named(self):
        step = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
        for words, env in (
            ("Open MPI's mpirun without PMIx", {"OMPI_COMM_WORLD_SIZE": "2"}),
            ("without PMI_FD", {"PMI_SIZE": "2", "PMI_RANK": "0"}),
            ("(PMI_FD) is closed", {"PMI_SIZE": "2", "PMI_RANK": "0", "PMI_FD": "1"}),
            ("use torchrun itself", {"WORLD_SIZE": "2", "RANK": "0"}),
            ("leave them to torchrun", {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "RANK": "2"}),
            ("srun spread the job over several hosts", {**step, "SLURM_STEP_NUM_NODES": "2"}),
            ("PMIx", {"PMIX_NAMESPACE": "gone", "PMIX_RANK": "0"}),
        ):
            with self.subTest(words):
                self.refuses(words, ACTOR, env=env)

    def test_an_unusable_launcher_counts_only_if_it_is_the_nearest(self):
        self.refuses("WORLD_SIZE", *cliq_run(1), "sh", "-c", 'WORLD_SIZE=2 "$0"; exit', ACTOR)
        self.forms_jobs(cliq_run(1), 1, env={"WORLD_SIZE": "2"})


class OpenMpi(EveryMpi, LauncherCase):
    mpi = "openmpi"
    launcher = staticmethod(open_mpi)

    def test_a_broken_pmix_library(self):
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "libpmix.so.2").touch()
            self.refuses(
                "install libpmix2",
                *open_mpi(2),
                "env",
                "-uOMPI_LIBDIR_LOC",
                f"LD_LIBRARY_PATH={folder}",
                ACTOR,
            )

    def test_several_hosts(self):
        with tempfile.TemporaryDirectory() as folder:
            # In place of ssh: runs the daemon here, with a folder for each host.
            agent = Path(folder) / "agent"
            agent.write_text(
                f'#!/bin/sh\nexport TMPDIR={folder}/$1\nmkdir "$TMPDIR"\nshift\nexec sh -c "$*"\n'
            )
            agent.chmod(0o700)
            env = {"OMPI_MCA_plm_rsh_agent": str(agent)}
            self.spans_hosts((*open_mpi(2), "--host", "localhost,127.0.0.3", "-x", "CLIQ_LINKS=tcp"), env)


class Mpich(EveryMpi, LauncherCase):
    mpi = "mpich"
    launcher = staticmethod(hydra)

    def test_several_hosts(self):
        for links in ("shm,tcp", "tcp"):
            launcher = hydra(2, "-launcher", "fork", "-hosts", "localhost,127.0.0.3")
            self.spans_hosts(launcher, {"CLIQ_LINKS": links})

    def test_a_pmi_port(self):
        self.refuses("leave out -pmi-port", *hydra(2, "-pmi-port"), ACTOR)

    def test_a_second_program_in_a_rank(self):
        result = run(*hydra(2), "sh", "-c", '"$0" && "$0"', ACTOR)
        self.check_jobs(result.stdout, 2)
        self.assertIn("one program in each rank", result.stdout)


class Slurm(EveryLauncher, LauncherCase):
    launcher = staticmethod(srun)
    abort_status = None

    @classmethod
    def setUpClass(cls):
        stack = contextlib.ExitStack()
        cls.addClassCleanup(stack.close)
        stack.enter_context(slurm.cluster())

    def batch(self, *command, inside=()):
        with tempfile.NamedTemporaryFile("r") as output:
            script = " ".join(f"'{word}'" for word in command)
            self.succeeds(*inside, "sbatch", "--wait", "-n", 3, "-o", output.name, "--wrap", script)
            return output.read()

    def test_pmi2(self):
        self.forms_jobs(srun(3, "--mpi=pmi2"), 3)
        self.works_with_mpi("mpicc.mpich", srun(3, "--mpi=pmi2"), "mpi-first", "cliq-first")
        self.aborts(srun(3, "--mpi=pmi2"))

    def test_pmix(self):
        self.forms_jobs(srun(3, "--mpi=pmix"), 3)
        self.aborts(srun(3, "--mpi=pmix"))

    def test_steps_of_one_job_at_the_same_time(self):
        script = 'srun --overlap -n 2 "$0" & srun --overlap -n 3 "$0"; wait'
        self.forms_jobs(("salloc", "-n", 3, "sh", "-c", script), 2, 3)

    def test_a_program_without_srun_is_one_rank(self):
        self.forms_jobs(("salloc", "-n", 3), 1)
        self.check_jobs(self.succeeds("salloc", "-n", 3, stdin=f"'{ACTOR}'\n"), 1)
        self.check_jobs(self.batch(ACTOR), 1)

    def test_a_batch_script_is_no_rank_of_the_job_that_sent_it(self):
        sender = (*srun(2), "sh", "-c", '[ "$SLURM_PROCID" = 1 ] || "$@"', "sh")
        self.check_jobs(self.batch(ACTOR, inside=sender), 1)

    def test_mpirun_inside(self):
        for mpirun in (open_mpi, hydra):
            self.forms_jobs(("salloc", "-n", 3, *mpirun(2)), 2)
        self.forms_jobs((*srun(1, "--mpi=pmix"), *hydra(3, "-launcher", "fork")), 3)

    def test_inside_mpirun(self):
        for mpirun in (open_mpi, hydra):
            self.forms_jobs((*mpirun(1), *srun(3)), 3)

    def test_an_abort_ends_only_the_step(self):
        result = run("salloc", "-n", 3, "sh", "-c", 'srun "$0" 1 abort || srun "$0"', ACTOR, timeout=100)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.check_jobs(result.stdout.replace(REASON, ""), 3)


class Torchrun(EveryLauncher, LauncherCase):
    launcher = staticmethod(torchrun)
    abort_status = None

    def test_a_restart_with_a_fixed_port(self):
        options = ("--master_port", *free_ports(1), "--max_restarts", 1)
        script = '[ "$TORCHELASTIC_RESTART_COUNT" = 1 ] && exec "$0"; exec "$0" 1 never-join'
        self.forms_jobs((*torchrun(3, *options), "sh", "-c", script), 3)

    def test_an_abort_is_not_restarted(self):
        self.aborts(torchrun(3, "--standalone", "--max_restarts", 2))

    def test_inside_mpirun(self):
        self.forms_jobs((*hydra(1), *torchrun(3)), 3)

    def test_inside_srun(self):
        with slurm.cluster():
            self.forms_jobs((*srun(1), *torchrun(3)), 3)

    def test_several_hosts(self):
        options = ("--nnodes", 2, "--master_port", *free_ports(1), "--node_rank")
        results = at_once(*[(*torchrun(1, *options, node), ACTOR) for node in range(2)])
        self.assertTrue(all(result.returncode != 0 for result in results))
        self.assertIn("set CLIQ_TOKEN", "".join(result.stdout for result in results))

        options = ("--nnodes", 2, "--master_port", *free_ports(1), "--node_rank")
        secret = ("env", "CLIQ_TOKEN=a secret")
        results = at_once(*[(*secret, *torchrun(1, *options, node), ACTOR) for node in range(2)])
        for rank, result in enumerate(results):
            self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
            self.assertIn(f"rank {rank} of 2, local rank 0, sum 3", result.stdout)


if __name__ == "__main__":
    # The suites may themselves run in a job.
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PMI", "TORCHELASTIC_"))]:
        del os.environ[name]
    isolate()
    unittest.main()
