"""`cliq status`, `cliq doctor`, traces, and the example that trains on through a kill."""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from support.commands import BUILD, CLIQ, SOURCE, Case, run, wait_until

STUCK = BUILD / "tests" / "stuck"
F_GETPIPE_SZ = 1032
TEXT = SOURCE / "include" / "cliq.h"


@contextlib.contextmanager
def job(ranks, *command, env=None, stdout=subprocess.PIPE):
    line = [str(word) for word in (CLIQ, "run", "-n", ranks, "--keep-going", "--grace", "0.1s", *command)]
    with subprocess.Popen(
        line,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, **(env or {})},
    ) as launcher:
        try:
            yield launcher
        finally:
            launcher.terminate()


@contextlib.contextmanager
def scene(name, ranks, env=None):
    """Gives the ranks' process ids."""
    with job(ranks, STUCK, name, env=env) as launcher:
        lines = sorted(launcher.stdout.readline().split() for _ in range(ranks))
        yield [int(pid) for _, pid in lines]


def communicators_of(pid):
    return json.loads(run(CLIQ, "status", "--json", pid).stdout)["communicators"]


def status_of(pid):
    (communicator,) = communicators_of(pid)
    return communicator


class Status(Case):
    def test_the_end_of_a_chain_of_waits_is_named(self):
        with scene("chain", 4) as pids:

            def has_settled():
                ranks = status_of(pids[0])["ranks"]
                return ranks[3]["state"] == "stopped" and all(r["waited_seconds"] > 0.2 for r in ranks[:3])

            self.assertTrue(wait_until(has_settled))
            found = status_of(pids[3])
            self.assertEqual(
                [(r["pid"], r["state"], r["sequence"], r["call"], r["needs"]) for r in found["ranks"]],
                [
                    (pids[0], "waiting", 3, "barrier", [2, 3]),
                    (pids[1], "waiting", 3, "barrier", [2, 3]),
                    (pids[2], "waiting", 2, "recv(from rank 3, tag 7)", [3]),
                    (pids[3], "stopped", 2, "allreduce(count 4, f32, sum)", []),
                ],
            )
            self.assertEqual((found["held_up_by"], found["is_deadlocked"]), ([3], False))
            self.assertIn("Held up by rank 3.", self.succeeds(CLIQ, "status", pids[0]))
            self.assertRegex(self.succeeds(CLIQ, "status"), rf"3 +{pids[3]} +stopped")

    def test_a_deadlock_is_called_one(self):
        with scene("circle", 3) as pids:
            self.assertTrue(wait_until(lambda: status_of(pids[0])["is_deadlocked"]))
            self.assertIn("wait for each other", self.succeeds(CLIQ, "status", pids[1]))

    def test_waits_for_requests_signals_and_notices_are_shown(self):
        calls = ["recv(from rank 1, tag 7)", "wait_signal(from rank 2, channel 3)", "wait_notice"]
        with scene("various", 3) as pids:

            def waits():
                return [r["call"] for r in status_of(pids[0])["ranks"] if r["waited_seconds"] > 0.1]

            self.assertTrue(wait_until(lambda: waits() == calls))
            self.assertEqual(status_of(pids[0])["held_up_by"], [2])

    def test_a_death_and_its_fault_are_shown(self):
        with scene("chain", 3) as pids:
            self.assertTrue(wait_until(lambda: status_of(pids[2])["ranks"][2]["state"] == "stopped"))
            os.kill(pids[1], signal.SIGKILL)
            self.assertTrue(wait_until(lambda: "rank 1 died" in status_of(pids[2])["fault"]))
            self.assertEqual(status_of(pids[2])["ranks"][1]["state"], "dead")

    def test_ranks_over_tcp_show_their_own_waits(self):
        with scene("chain", 3, {"CLIQ_LINKS": "tcp"}) as pids:
            self.assertTrue(wait_until(lambda: status_of(pids[0])["ranks"][0]["call"] == "barrier"))
            self.assertTrue(wait_until(lambda: status_of(pids[0])["ranks"][0]["waited_seconds"] > 0))
            self.assertTrue(status_of(pids[2])["has_other_hosts"])
            self.assertEqual(status_of(pids[2])["ranks"][0]["rank"], 2)

    def test_other_processes_have_none_and_bad_arguments_are_refused(self):
        self.assertEqual(
            json.loads(self.succeeds(CLIQ, "status", "--json", os.getpid())), {"communicators": []}
        )
        self.fails(2, "a PID", CLIQ, "status", "me")

    def test_a_timeout_gives_the_late_ranks_calls(self):
        result = run(CLIQ, "run", "-n", 3, "--grace", "0.1s", STUCK, "chain", env={"CLIQ_TIMEOUT": "3"})
        self.assertIn("rank 1 and rank 2 kept barrier waiting", result.stderr)
        self.assertIn("rank 1 is in recv(from rank 2, tag 7)", result.stderr)
        self.assertIn("rank 2 was last in collective 2, allreduce(count 4, f32, sum)", result.stderr)


class Doctor(Case):
    def test_it_tries_the_host_and_follows_the_settings(self):
        report = self.succeeds(CLIQ, "doctor")
        for pattern in (
            r"instructions +portable",
            r"link +shared memory",
            r"trial +passed",
            r"RDMA +no|(RoCE|InfiniBand), ",
            r"open files +\d+",
        ):
            self.assertRegex(report, pattern)
        env = {"CLIQ_SIMD": "portable", "CLIQ_LINKS": "tcp", "CLIQ_TOKEN": "not for showing"}
        report = self.succeeds("sh", "-c", 'ulimit -n 200 && exec "$0" doctor', CLIQ, env=env)
        for pattern in (
            r"reductions use +portable",
            r"link +the one between hosts",
            r"200\n +Remedy: `ulimit -n",
        ):
            self.assertRegex(report, pattern)
        self.assertNotIn(env["CLIQ_TOKEN"], report + self.succeeds(CLIQ, "settings", env=env))

    def test_a_bad_setting_fails_it(self):
        for name in ("CLIQ_SPIN", "CLIQ_INTERFACE"):
            result = run(CLIQ, "doctor", env={name: "nonsense"})
            self.assertEqual(result.returncode, 1)
            self.assertIn(f'{name} is "nonsense"', result.stdout)


class DoctorOnStandIn(Case):
    def check(self, *patterns, **machine):
        env = {f"STAND_IN_{name.upper()}": str(value) for name, value in machine.items()}
        report = self.succeeds(
            CLIQ, "doctor", env={"LD_LIBRARY_PATH": str(BUILD / "tests" / "stand_in"), **env}
        )
        for pattern in patterns:
            self.assertRegex(report, pattern)

    def test_each_kind_of_machine(self):
        self.check("GPU 2 ", "access +to all", "multicast +works", "side by side", devices=3, multicast=1)
        self.check("none to GPU 1\n +Remedy", "through pinned host", "no multicast", devices=2, peer_access=0)
        self.check("offered, but .*\n.*IMEX", "travel as +descriptors", devices=2)
        self.check("joined, in clique 1", "travel as +fabric handles", devices=2, fabric="working")


class Trace(Case):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name) / "trace.json"
        self.env = {"CLIQ_TRACE": str(self.path)}

    def calls(self):
        """Each rank's, in order, as (name, status); one that has not ended has no status."""
        events = json.loads(self.path.read_text())
        names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
        calls, open_calls = {name: [] for name in names.values()}, {}
        for event in sorted((event for event in events if event["ph"] != "M"), key=lambda event: event["ts"]):
            if event["ph"] == "E":
                open_calls.pop(event["tid"]).append(event["args"]["status"])
                continue
            self.assertNotIn(event["tid"], open_calls)
            calls[names[event["pid"]]].append([event["name"]])
            if event["ph"] == "B":
                open_calls[event["tid"]] = calls[names[event["pid"]]][-1]
        return calls

    def test_all_ranks_calls_replace_an_old_file(self):
        for links in ("shm", "tcp"):
            self.path.write_text("an old trace")
            self.succeeds(CLIQ, "run", "-n", 3, STUCK, "busy", env={**self.env, "CLIQ_LINKS": links})
            wanted = {
                f"rank {rank}": [["allreduce(count 4, f32, sum)", "CLIQ_OK"]] * 3000
                + [["barrier", "CLIQ_OK"], ["recv(from any rank, tag 5)"]]
                + [[f"send(to rank {(rank + 1) % 3}, tag 5)", "CLIQ_OK"]]
                for rank in range(3)
            }
            self.assertTrue(self.calls() == wanted)

    def test_windows_and_one_sided_calls(self):
        self.succeeds(CLIQ, "run", "-n", 2, STUCK, "windows", env=self.env)
        names = ["win_create(64 bytes, host)", "win_register", "put(to rank 1)", "put_signal(to rank 1)"]
        names += ["wait_signal(from rank 1, channel 0)", "put_notice(to rank 1)", "wait_notice"]
        names += [
            "get(from rank 1)",
            "fetch_add(at rank 1)",
            "fetch_replace(at rank 1)",
            "flush(to all ranks)",
        ]
        wanted = [[name] if name.startswith("put(") else [name, "CLIQ_OK"] for name in names]
        self.assertEqual(self.calls()["rank 0"][: len(names)], wanted)

    def test_a_job_that_hangs_shows_where(self):
        with scene("circle", 2, self.env):
            self.assertTrue(wait_until(lambda: self.path.read_text().count("tag 7") == 2))
        self.assertEqual(self.calls()["rank 0"][-1], ["recv(from rank 1, tag 7)"])

    def test_a_path_that_cannot_serve_is_named(self):
        for path in ("/no/such/folder/trace.json", "/dev/null"):
            self.fails(9, "CLIQ_TRACE", CLIQ, "run", "-n", 2, STUCK, env={"CLIQ_TRACE": path})


class Example(Case):
    def test_training_goes_on_through_kills(self):
        def last_loss(output):
            return float(re.findall(r"step 160: loss ([0-9.]+)", output)[0])

        program = (BUILD / "bin" / "train_on", TEXT, 161)
        announce = ("sh", "-c", 'echo "$CLIQ_RANK $$" >&2 && exec "$@"', "sh")
        # A full pipe holds rank 0 up at its first report, so that the job cannot end before the kills.
        reader, writer = os.pipe()
        os.write(writer, bytes(fcntl.fcntl(writer, F_GETPIPE_SZ)))
        with job(4, *announce, *program, stdout=writer) as launcher, open(reader) as pipe:
            os.close(writer)
            pids = dict(launcher.stderr.readline().split() for _ in range(4))

            def has_begun():
                return any(found["ranks"][1]["sequence"] == 2 for found in communicators_of(pids["1"]))

            self.assertTrue(wait_until(has_begun))
            os.kill(int(pids["0"]), signal.SIGKILL)
            os.kill(int(pids["2"]), signal.SIGKILL)
            output = pipe.read()
        self.assertIn("going on with 2 ranks", output)
        self.assertAlmostEqual(last_loss(output), last_loss(self.succeeds(*program)), delta=0.005)


if __name__ == "__main__":
    unittest.main()
