"""`cliq run --nccl`, and loading the drop-in by name as vLLM does."""

import json
import shutil
import sys
import tempfile
import unittest
from pathlib import Path

from support.commands import BUILD, CLIQ, Case, run

LIBRARY = BUILD / "lib" / "cliq" / "libnccl.so.2"
LOAD = "import ctypes, json, os; nccl = ctypes.CDLL('libnccl.so.2'); "


def under_nccl(script, *options):
    return (CLIQ, "run", "--nccl", "-n1", *options, sys.executable, "-c", LOAD + script)


class Run(Case):
    def test_the_name_finds_the_drop_in(self):
        script = "print([line.split()[-1] for line in open('/proc/self/maps') if 'libnccl' in line][0])"
        self.assertEqual(self.succeeds(*under_nccl(script)).strip(), str(LIBRARY))

    def test_ranks_get_pytorchs_variables_and_keep_the_users(self):
        script = "os.write(1, json.dumps(dict(os.environ)).encode() + b'\\n')"
        command = under_nccl(script, "-n2", "--prefix")
        lines = self.succeeds(*command, env={"LD_PRELOAD": "libm.so.6"}).splitlines()
        first, second = (json.loads(line.partition(" ")[2]) for line in sorted(lines))
        self.assertEqual([first["RANK"], second["RANK"], second["LOCAL_RANK"]], ["0", "1", "1"])
        self.assertEqual([first["WORLD_SIZE"], first["LOCAL_WORLD_SIZE"]], ["2", "2"])
        self.assertEqual(first["MASTER_PORT"], second["MASTER_PORT"])
        self.assertEqual(first["LD_PRELOAD"], f"libm.so.6:{LIBRARY}")
        script = "print(os.environ['MASTER_PORT'])"
        self.assertEqual(self.succeeds(*under_nccl(script), env={"MASTER_PORT": "12"}), "12\n")

    def test_cliqs_own_programs_still_find_their_job(self):
        for ranks in (1, 2):
            output = self.succeeds(CLIQ, "run", "--nccl", "-n", ranks, BUILD / "bin" / "hello")
            self.assertEqual(output.count(f"the sum is {ranks}"), ranks)

    def test_a_library_that_cannot_be_preloaded_is_an_error(self):
        with tempfile.TemporaryDirectory(" with spaces") as folder:
            for part in ("bin", "lib/cliq"):
                Path(folder, part).mkdir(parents=True)
            command = (shutil.copy(CLIQ, f"{folder}/bin"), "run", "--nccl", "-n1", "true")
            self.fails(1, "cannot preload", *command)
            shutil.copy(LIBRARY, f"{folder}/lib/cliq")
            self.fails(1, "without spaces", *command)

    def test_nccl_debug_prints_errors_and_the_version(self):
        script = "nccl.ncclCommInitAll(ctypes.byref(ctypes.c_void_p()), 1, ctypes.byref(ctypes.c_int(1000)))"
        self.assertEqual(run(*under_nccl(script), env={"NCCL_DEBUG": ""}).stderr, "")
        for level, has_error in (("VERSION", False), ("warn", True), ("INFO", True)):
            printed = run(*under_nccl(script), env={"NCCL_DEBUG": level}).stderr
            self.assertIn("as NCCL 2.32", printed)
            self.assertEqual("NCCL WARN ncclCommInitAll" in printed, has_error, printed)
            self.assertEqual("cliq: rank 0: host" in printed, level == "INFO", printed)


if __name__ == "__main__":
    unittest.main()
