"""`cliq run`."""

import os
import signal
import subprocess
import unittest

from support.commands import BUILD, CLIQ, Case, is_running, run, wait_until

ACTOR = BUILD / "tests" / "actor"


def shell(ranks, script, *options):
    return (CLIQ, "run", "-n", ranks, *options, "sh", "-c", script)


class Starting(Case):
    def test_ranks_find_each_other(self):
        for ranks in (1, 3, 64):
            lines = self.succeeds(CLIQ, "run", "-n", ranks, BUILD / "bin" / "hello").splitlines()
            self.assertCountEqual(lines, [f"rank {r} of {ranks}: the sum is {ranks}" for r in range(ranks)])

    def test_a_rank_may_run_several_programs_in_turn(self):
        hello = BUILD / "bin" / "hello"
        self.assertEqual(self.succeeds(*shell(2, f"'{hello}' && '{hello}'")).count("the sum is 2"), 4)

    def test_arguments_pass_unchanged_and_only_rank_0_reads_input(self):
        self.assertEqual(self.succeeds(CLIQ, "run", "-n1", "printf", "%s|", "-n", "a b", ""), "-n|a b||")
        output = self.succeeds(*shell(2, 'echo "$CLIQ_RANK:$(cat)"'), stdin="text")
        self.assertCountEqual(output.split(), ["0:text", "1:"])

    def test_ranks_get_processors_of_their_own_if_there_are_enough(self):
        def processors(ranks, *options):
            script = "import os; os.write(1, b'%r\\n' % sorted(os.sched_getaffinity(0)))"
            output = self.succeeds(CLIQ, "run", "-n", ranks, *options, "python3", "-c", script)
            return [{int(word) for word in line.strip("[]").split(",")} for line in output.splitlines()]

        allowed = os.sched_getaffinity(0)
        ranks = min(len(allowed), 4)
        sets = processors(ranks)
        self.assertEqual(sum(map(len, sets)), len(set().union(*sets)))
        self.assertEqual(processors(2, "--no-bind"), [allowed] * 2)
        if len(allowed) < 16:
            self.assertEqual(processors(len(allowed) + 1), [allowed] * (len(allowed) + 1))

    def test_prefixes_keep_lines_whole(self):
        result = run(
            *shell(3, "printf a; sleep 0.1; echo b; seq 2000; echo oops >&2; printf end", "--prefix")
        )
        for rank in range(3):
            own = [line[4:] for line in result.stdout.splitlines() if line.startswith(f"[{rank}] ")]
            self.assertEqual(own, ["ab", *map(str, range(1, 2001)), "end"])
        self.assertCountEqual(result.stderr.splitlines(), [f"[{rank}] oops" for rank in range(3)])

    def test_bad_command_lines(self):
        self.fails(2, "number of ranks", CLIQ, "run", "true")
        self.fails(2, "name the program", CLIQ, "run", "-n", 2)
        for ranks in ("0", "65", "two", "-1", ""):
            self.fails(2, "from 1 to 64", CLIQ, "run", "-n", ranks, "true")
        self.fails(2, "--bogus is not an option", CLIQ, "run", "-n", 2, "--bogus", "true")
        self.fails(2, "-n needs a value", CLIQ, "run", "-n")
        self.fails(2, '"walk" is not a command', CLIQ, "walk")
        self.fails(127, "/no/such/program", CLIQ, "run", "-n", 2, "/no/such/program")
        self.fails(126, "Permission denied", CLIQ, "run", "-n", 2, "/")
        self.assertIn("--keep-going", self.succeeds(CLIQ, "run", "--help"))


class Failing(Case):
    def test_the_first_failure_is_reported_and_survivors_get_time(self):
        script = "[ $CLIQ_RANK = 1 ] && exit 7; sleep 0.5; echo survived; exit 3"
        result = self.fails(7, "rank 1 failed first: it exited with status 7", *shell(3, script))
        self.assertEqual(result.stdout.count("survived"), 2)

    def test_survivors_are_killed_in_the_end(self):
        script = "[ $CLIQ_RANK = 2 ] && kill -KILL $$; [ $CLIQ_RANK = 1 ] && kill -STOP $$; sleep 1000"
        result = self.fails(137, "rank 2 failed first", *shell(3, script, "--grace", "200ms"))
        self.assertIn("SIGKILL", result.stderr)
        self.assertIn("killed rank 0 and rank 1", result.stderr)

    def test_keep_going(self):
        script = "[ $CLIQ_RANK = 0 ] && exit 7; sleep 0.5; echo survived"
        result = self.fails(7, "rank 0 failed first", *shell(2, script, "--keep-going", "--grace=0"))
        self.assertEqual(result.stdout, "survived\n")

    def test_the_cause_is_blamed_although_its_victims_exit_sooner(self):
        result = self.fails(5, "rank 1 failed first", CLIQ, "run", "-n", 3, ACTOR, 1, "exit-slowly")
        self.assertEqual(result.stdout.count("rank 1 died"), 2)

    def test_nobody_waits_for_a_rank_that_ended_before_joining(self):
        for rank in (0, 2):
            command = (CLIQ, "run", "-n", 3, "--keep-going", ACTOR, rank, "never-join")
            result = self.fails(4, f"rank {rank} failed first", *command, env={"CLIQ_TIMEOUT": "0"})
            self.assertEqual(result.stdout.count(f"rank {rank} ended"), 2)


class Ending(Case):
    def start(self, script, *options):
        """Starts two ranks, each of which first prints a line of process ids."""
        command = [str(word) for word in shell(2, script, *options)]
        launcher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        self.addCleanup(launcher.stdout.close)
        self.addCleanup(launcher.wait)
        self.addCleanup(launcher.kill)
        return launcher, [int(pid) for _ in range(2) for pid in launcher.stdout.readline().split()]

    def test_signals_are_forwarded(self):
        script = "trap 'echo usr1' USR1; trap 'echo term; exit 0' TERM; echo $$; while :; do sleep 0.05; done"
        launcher, _ = self.start(script)
        launcher.send_signal(signal.SIGUSR1)
        self.assertEqual([launcher.stdout.readline() for _ in range(2)], ["usr1\n"] * 2)
        launcher.send_signal(signal.SIGTERM)
        self.assertEqual(launcher.stdout.read(), "term\n" * 2)
        self.assertEqual(launcher.wait(), 0)

    def test_ranks_that_ignore_a_signal_are_killed(self):
        launcher, pids = self.start("trap '' TERM; echo $$; sleep 1000", "--grace", "0.2")
        launcher.terminate()
        self.assertEqual(launcher.wait(20), 128 + signal.SIGTERM)
        self.assertFalse(any(map(is_running, pids)))

    def test_no_orphan_after_a_clean_end(self):
        launcher, pids = self.start("setsid sleep 1000 & echo $!")
        self.assertEqual(launcher.wait(20), 0)
        self.assertFalse(any(map(is_running, pids)))

    def test_no_orphan_when_either_launcher_process_is_killed(self):
        for victim in ("front", "supervisor"):
            launcher, pids = self.start("setsid sleep 1000 & echo $PPID $$ $!; wait")
            os.kill(launcher.pid if victim == "front" else pids[0], signal.SIGKILL)
            self.assertNotEqual(launcher.wait(20), 0)
            self.assertTrue(wait_until(lambda pids=pids: not any(map(is_running, pids))))


if __name__ == "__main__":
    unittest.main()
