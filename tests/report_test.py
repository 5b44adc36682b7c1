"""The report for owners of large machines, and the benchmark's chart."""

import json
import re
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

from support.commands import BUILD, SOURCE, Case, is_running, run, wait_until

sys.path.insert(0, str(SOURCE / "bench"))
import privacy
import report
import targets

REPORT = sys.executable, "-B", SOURCE / "bench/report.py", "--build", BUILD


class InFolder(Case):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)


class Report(InFolder):
    def test_private_facts_go_and_the_rest_stays(self):
        def scrub(text):
            return privacy.scrub(text, Path("/home/ada/cliq"), ["ada", "Node-7"])

        for text, left in {
            "at 192.0.2.17:4000.": "at <address>:4000.",
            "GID 3 (2001:db8::7), fe80::1%eth0, [::1]:5": "GID 3 (<address>), <address>%eth0, [<address>]:5",
            "02:00:5e:10:00:01 0002:c903:0001:0203": "<address> <address>",
            "GPU-0a1b2c3d-1111-2222-3333-444455556666": "<uuid>",
            "CLIQ_JOB=" + "5f" * 32: "CLIQ_JOB=<key>",
            "/home/ada/cliq/tests/a.c:3 '/data/acme/x.so'": "tests/a.c:3 '<folder>/x.so'",
            "[node-7:12] Ada, ada@example.org": "[<name>:12] <name>, <account>",
        }.items():
            self.assertEqual(scrub(text), left)
        harmless = "mlx5_0:1 adapter NCCL 2.32.3 alg GB/s 12.50 (3.1x) 4/9 /dev/infiniband/uverbs0 12:30:01"
        self.assertEqual(scrub(harmless), harmless)

    def test_each_way_that_a_step_ends(self):
        def take(script, limit=60, **options):
            outcome = report.take(report.Step("a step", ["sh", "-c", script], **options), limit)
            return outcome.verdict, outcome.note, outcome.output

        self.assertEqual(take("echo fine", is_shown=False), ("passed", "", ""))
        self.assertEqual(take("echo why; exit 3", is_shown=False), ("FAILED", "exit status 3", "why"))
        self.assertEqual(take("echo SKIPPED: no card; exit 77")[:2], ("skipped", "no card"))
        self.assertEqual(take("echo Leaving out NCCL: no header")[:2], ("passed", "without NCCL"))
        self.assertEqual(take("echo TCP", proof="queue pairs")[0], "FAILED")
        self.assertEqual(take("sleep 100", limit=0.1)[:2], ("FAILED", "no end after 0.1 s"))
        orphan = int(take("sleep 100 & echo $!")[2])
        self.assertTrue(wait_until(lambda: not is_running(orphan)))

    def test_a_run_writes_its_results_and_no_name(self):
        output = self.folder / "report.md"
        only = "--output", output, "--only", "^suite settings$|several hosts"
        launcher = "sh -c 'echo a stranger; exec \"$@\" --sizes 8 --rounds 1' sh"
        self.succeeds(*REPORT, *only, "--launcher", launcher, env={"CLIQ_TOKEN": "hush-hush"})
        text = output.read_text()
        self.assertIn("Of 3 steps, 3 passed", text)
        self.assertRegex(text, r"alltoall, host, private buffers\n +size.*\n +8 B .* verified")
        self.assertRegex(text, "address +<address>")
        for private in ("hush-hush", "a stranger", str(SOURCE)):
            self.assertNotIn(private, text)
        self.assertEqual(run(*REPORT, *only, "--launcher", "false").returncode, 1)
        self.assertIn("| bench on several hosts | FAILED |", output.read_text())

    def test_ports_are_read_from_the_doctor(self):
        lines = [
            "  mlx5_0:1               InfiniBand, active, GID 0 (fe80::1)",
            "  mlx5_1:1               RoCE, down, GID 3 (192.0.2.1)",
            "  mlx5_2:2               RoCE, active, GID 3 (192.0.2.2)",
        ]
        self.assertEqual(report.Machine.from_doctor("\n".join(lines)).ports, ["mlx5_0:1", "mlx5_2:2"])


class OnStandIn(Case):
    def test_the_plan_uses_every_gpu(self):
        env = {
            "LD_LIBRARY_PATH": str(BUILD / "tests/stand_in"),
            "STAND_IN_DEVICES": "6",
            "STAND_IN_MULTICAST": "1",
        }
        plan = self.succeeds(*REPORT, "--list", env=env)
        self.assertEqual(
            re.findall(r"(?m)^bench GPU, (\d) ranks: .*--on gpu --ranks \1", plan), ["2", "4", "6"]
        )
        self.assertRegex(plan, "CLIQ_MULTICAST=reduce .* -n 6")
        self.assertLess(plan.index("suite gpu_allreduce:"), plan.index("suite allreduce:"))


class Targets(Case):
    def test_the_bare_sum_is_checked_and_timed_on_both_kinds_of_buffer(self):
        compare = (
            sys.executable,
            "-B",
            SOURCE / "bench/compare.py",
            "--build",
            BUILD,
            "--bare",
            "--on",
            "host",
        )
        output = self.succeeds(*compare, "--sizes", "8,1K,300K,16M", "--passes", 1, "--rounds", 1)
        self.assertEqual(len(re.findall(r"% +15% or 40 ns (met|MISSED)", output)), 8)
        self.fails(2, "between two ranks", *compare, "--ranks", 3)

    def test_the_wider_of_the_two_allowances_counts(self):
        for time, bare, word in (
            (0.139, 0.1, "met"),
            (0.141, 0.1, "MISSED"),
            (114, 100, "met"),
            (116, 100, "MISSED"),
        ):
            self.assertEqual(targets.judge_beside_bare(time, bare).split()[-1], word)

    def test_a_size_is_held_against_every_larger_one(self):
        self.assertEqual(targets.out_of_order({1: 1.2, 2: 1.09, 3: 1.15, 4: 1.0, 5: 9}), [(1, 4), (3, 4)])


class Chart(InFolder):
    def words(self, path):
        return [text.text for text in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]

    def test_the_benchmark_draws_what_it_measured(self):
        quick = "--on", "host", "--collectives", "allreduce", "--sizes", "8,1K", "--passes", 1, "--rounds", 1
        # With no compiler of an MPI on the PATH, cliq is measured alone.
        self.succeeds(
            *(sys.executable, "-B", SOURCE / "bench/compare.py", "--build", BUILD, "--output", self.folder),
            *quick,
            env={"PATH": str(self.folder)},
        )
        self.assertLessEqual(
            {"CPU, private buffers", "cliq", "KiB"}, set(self.words(self.folder / "chart.svg"))
        )

    def test_runs_are_joined_and_slower_lines_lie_higher(self):
        def save(name, scenario, peer):
            rows = [
                {"collective": "allreduce", "scenario": scenario, "bytes": size, "median_us": time}
                | {"peers_us": {peer: 25 * time}, "least_speedup": 25}
                for size, time in ((1024, 1), (1 << 20, 10))
            ]
            (self.folder / name).write_text(
                json.dumps({"ranks": 2, "processor": "P", "gpu": "G", "rows": rows})
            )
            return self.folder / name

        chart = sys.executable, "-B", SOURCE / "bench/chart.py", "-o", self.folder / "chart.svg"
        runs = [
            ("old", "host-private", "old"),
            ("gpu", "gpu-plain-back-to-back", "<A&B>"),
            ("new", "host-private", "new"),
        ]
        self.succeeds(*chart, *(save(*each) for each in runs))
        words = self.words(self.folder / "chart.svg")
        self.assertLessEqual({"GPU, back to back", "2 processes, G", "<A&B>", "new", "25x"}, set(words))
        self.assertNotIn("old", words)
        heights = [float(y) for y in re.findall(r'cy="(.*?)"', (self.folder / "chart.svg").read_text())[:4]]
        self.assertEqual(heights, sorted(heights, reverse=True))
        self.fails(1, "Cannot read", *chart, SOURCE / "README.md")


if __name__ == "__main__":
    unittest.main()
