"""The benchmark, the examples and the library as their users meet them.

With the argument OnGpu, runs only the part that needs a GPU.
"""

import json
import re
import sys
import tempfile
import time
import unittest
from pathlib import Path

from support.commands import BUILD, CLIQ, SOURCE, Case, run

QUICK = ("--rounds", 1, "--sizes", "8,40K")
TEXT = SOURCE / "include" / "cliq.h"


class Programs(Case):
    def bench(self, *options):
        return json.loads(self.succeeds(CLIQ, "bench", "--json", *QUICK, *options))

    def losses(self, program, ranks):
        output = self.succeeds(CLIQ, "run", "-n", ranks, BUILD / "bin" / program, TEXT, 41)
        return [float(loss) for loss in re.findall(r"loss ([0-9.]+)", output)]

    def check_training(self, program):
        alone = self.losses("train", 1)
        self.assertAlmostEqual(alone[0], 8, places=2)
        self.assertLess(alone[-1], 3.5)
        for ranks in (1, 2, 4):
            losses = self.losses(program, ranks)
            self.assertEqual(len(losses), len(alone))
            for loss, wanted in zip(losses, alone):
                self.assertAlmostEqual(loss, wanted, delta=0.002)


class OnHost(Programs):
    def test_the_kv_cache_example_moves_every_page(self):
        for links in ("shm", "tcp"):
            output = self.succeeds(CLIQ, "run", "-n", 2, BUILD / "bin/kv_cache", env={"CLIQ_LINKS": links})
            self.assertEqual(output, "160 pages arrived, with 0 wrong values\n")

    def test_bench_json(self):
        report = self.bench("--on", "host", "-n", 4)
        self.assertEqual(
            [(row["scenario"], row["bytes"]) for row in report["rows"]],
            [(scenario, size) for scenario in ("host-private", "host-window") for size in (8, 40960)],
        )
        for row in report["rows"]:
            self.assertGreaterEqual(row["p99_us"], row["median_us"])
            self.assertAlmostEqual(
                row["algorithm_gb_per_s"] * row["median_us"] * 1e3 / row["bytes"], 1, places=2
            )
            self.assertAlmostEqual(row["bus_gb_per_s"] / row["algorithm_gb_per_s"], 1.5, places=3)

    def test_bench_table(self):
        table = self.succeeds(CLIQ, "bench", "--on", "host", *QUICK)
        self.assertEqual(len(re.findall(r"^ +(8 B|40 KiB) .* verified$", table, re.MULTILINE)), 4)

    def test_bench_verifies_every_type_and_operation(self):
        for kind in ("i8", "u8", "i32", "u64", "f8e4m3", "f8e5m2", "f16", "bf16", "f32", "f64"):
            for op in ("sum", "prod", "min", "max", "avg"):
                report = self.bench("--on", "host", "-n", 3, "--type", kind, "--op", op, "--sizes", "10K")
                self.assertEqual((report["type"], report["op"], len(report["rows"])), (kind, op, 2))

    def test_bench_verifies_every_collective(self):
        rows = self.bench("--on", "host", "-n", 3, "--collectives", "all")["rows"]
        self.assertEqual(len({row["collective"] for row in rows}), 12)

    def test_bench_can_make_a_rank_late(self):
        start = time.monotonic()
        self.assertEqual(len(self.bench("--on", "host", "--late", 50000)["rows"]), 4)
        self.assertGreater(time.monotonic() - start, 4 * 3 * 0.05)  # a row takes three calls or more

    def test_bench_notices_a_wrong_result(self):
        peer = BUILD / "tests" / "libwrong_peer.so"
        self.fails(
            1, "wrong result from a careless peer", CLIQ, "bench", "--on", "host", "--peer", peer, *QUICK
        )

    def test_bench_refuses_bad_options(self):
        for option, value in (("--sizes", "1K,,2K"), ("--sizes", "6"), ("--type", "f128"), ("--op", "mean")):
            self.fails(2, option, CLIQ, "bench", option, value)

    def test_the_loss_falls_alike_on_any_number_of_ranks(self):
        self.check_training("train")

    def test_training_refuses_what_it_cannot_read(self):
        for path, words in (
            ("/no/such/file", "No such file"),
            ("/", "directory"),
            ("/dev/null", "too short"),
        ):
            self.fails(1, words, BUILD / "bin" / "train", path)

    def test_settings_are_checked_and_documented(self):
        hello = BUILD / "bin" / "hello"
        self.assertEqual(run(hello).stderr, "")
        self.assertIn(
            "CLIQ_TIMOUT is not a setting; the nearest is CLIQ_TIMEOUT",
            run(hello, env={"CLIQ_TIMOUT": "1"}).stderr,
        )
        self.assertIn("zero-copy", run(hello, env={"CLIQ_VERBOSE": "on"}).stderr)
        self.fails(1, 'CLIQ_TIMEOUT is "soon"', hello, env={"CLIQ_TIMEOUT": "soon"})
        listed = re.findall(r"^CLIQ_\w+", self.succeeds(CLIQ, "settings"), re.MULTILINE)
        documented = re.findall(
            r"^\| `(CLIQ_\w+)`", (SOURCE / "docs" / "settings.md").read_text(), re.MULTILINE
        )
        self.assertEqual(listed, documented)

    def test_the_library_exports_its_header_and_needs_only_libc(self):
        library = BUILD / "lib" / "libcliq.so"
        exported = set(re.findall(r" T (\w+)", self.succeeds("nm", "-D", "--defined-only", library)))
        header = "".join((SOURCE / "include" / name).read_text() for name in ("cliq.h", "cliq_device.h"))
        self.assertEqual(
            exported,
            set(re.findall(r"^(?!static|typedef|CLIQ_)\w[\w ]*[ *](cliq_\w+)\(", header, re.MULTILINE)),
        )
        needed = re.findall(r"NEEDED.*\[(?:lib)?([a-z]+)", self.succeeds("readelf", "-d", library))
        sanitizers = {"asan", "ubsan", "tsan"} & set(needed)
        # With a sanitizer, gcc records even the libraries that nothing uses.
        extra = {*sanitizers, "m"} if sanitizers else set()
        self.assertLessEqual(set(needed), {"c", "ld", "dl", "pthread", *extra})

    def test_the_readme_program_compiles_as_c_and_as_cpp(self):
        program = re.search(r"```c\n(.*?)```", (SOURCE / "README.md").read_text(), re.DOTALL).group(1)
        self.assertEqual(program, (SOURCE / "examples" / "hello.c").read_text())
        with tempfile.TemporaryDirectory() as folder:
            for language, standard in (("c", "c99"), ("c++", "c++11")):
                self.succeeds(
                    *("g++", "-x", language, f"-std={standard}", "-Wall", "-Wextra", "-pedantic", "-Werror"),
                    *("-I", SOURCE / "include", "-c", "-o", Path(folder) / "hello.o", "-"),
                    stdin=program,
                )


class OnGpu(Programs):
    def test_bench(self):
        rows = self.bench("--on", "gpu", "--type", "bf16")["rows"]
        self.assertEqual(len({(row["scenario"], row["bytes"]) for row in rows}), 18)

    def test_the_loss_falls_as_on_the_host(self):
        self.check_training("train_gpu")


if __name__ == "__main__":
    if "OnGpu" in sys.argv:
        probe = run(CLIQ, "bench", "-n", 1, "--rounds", 1, "--sizes", 8)
        if reason := probe.stdout.partition("No GPU rows: ")[2]:
            print("SKIPPED:", reason)
            sys.exit(77)
    unittest.main()
