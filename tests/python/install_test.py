"""pip builds a wheel from a git URL of this tree, which then works in an empty environment."""

import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from support.commands import BUILD, SOURCE, Case

ALONE = {"PYTHONPATH": ""}
RANK = """
import cliq, os
from cliq import _native
comm = _native.join(bytes.fromhex(os.environ["ID"]), int(os.environ["CLIQ_RANK"]), 2, 60)
comm.barrier(None)
print(next(line.split()[-1] for line in open("/proc/self/maps") if "libcliq" in line))
"""


class Install(Case):
    def test_from_a_git_url(self):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name).resolve()
            wheel = self.build_wheel(folder)
            self.assertRegex(wheel.name, r"^cliq-.*-cp310-abi3-")
            self.check_contents(zipfile.ZipFile(wheel).namelist())
            self.succeeds(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
            python = folder / "venv" / "bin" / "python"
            self.succeeds(
                sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel, env=ALONE
            )
            self.check_use(python, python.with_name("cliq"), wheel.name.split("-")[1])
            self.check_c_program(next(folder.glob("venv/lib/*/site-packages/cliq")), folder / "hello")

    def check_c_program(self, package, program):
        library = package / "lib/libcliq.so.1", f"-Wl,-rpath,{package / 'lib'}"
        self.succeeds("cc", SOURCE / "examples/hello.c", "-I", package / "include", *library, "-o", program)
        output = self.succeeds(package / "bin/cliq", "run", "-n", 3, program)
        self.assertEqual(output.count("the sum is 3"), 3)

    def build_wheel(self, folder):
        clone = folder / "clone"
        listed = self.succeeds("git", "-C", SOURCE, "ls-files", "--cached", "--others", "--exclude-standard")
        for path in filter(lambda path: (SOURCE / path).is_file(), listed.splitlines()):
            (clone / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(SOURCE / path, clone / path)
        git = "git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@localhost"
        for words in (("init",), ("add", "."), ("commit", "--no-verify", "--no-gpg-sign", "-m", "Test")):
            self.succeeds(*git, *words)
        launcher = SOURCE / "tests/support/reuse-objects"
        quick = "-Ccmake.define.CLIQ_CUDA=OFF", f"-Ccmake.define.CMAKE_C_COMPILER_LAUNCHER={launcher}"
        offline = "--no-build-isolation", "--no-index"
        self.succeeds(
            sys.executable,
            "-m",
            "pip",
            "wheel",
            *quick,
            *offline,
            "--no-cache-dir",
            "-w",
            folder,
            f"git+{clone.as_uri()}",
            env={**ALONE, "CMAKE_BUILD_PARALLEL_LEVEL": "2", "REUSED_BUILD": str(BUILD)},
            timeout=600,
        )
        return next(folder.glob("*.whl"))

    def check_contents(self, names):
        for name in ("torch/group.py", "py.typed", "_native.pyi", "include/cliq.h", "lib/cliq/libnccl.so.2"):
            self.assertIn(f"cliq/{name}", names)

    def check_use(self, python, command, version):
        script = "import cliq; print(cliq.__version__, cliq.create_id().hex())"
        found, group_id = self.succeeds(python, "-c", script, env=ALONE).split()
        self.assertEqual(found, version)
        libraries = self.succeeds(command, "run", "-n", 2, python, "-c", RANK, env={**ALONE, "ID": group_id})
        self.assertEqual(libraries.count(str(python.parents[1])), 2)
        mapped = self.succeeds(command, "run", "--nccl", "-n", 1, "cat", "/proc/self/maps", env=ALONE)
        self.assertRegex(mapped, rf"{python.parents[1]}/.*/libnccl\.so\.2")
        self.assertNotIn(str(BUILD), mapped)
        self.fails(3, "", command, "run", "-n", 1, "sh", "-c", "exit 3", env=ALONE)
