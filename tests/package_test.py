"""Installs cliq outside the checkout in each way, and builds and runs the README's program against it."""

import json
import re
import shlex
import tempfile
import unittest
from pathlib import Path

from support.commands import BUILD, CLIQ, SOURCE, Case, run

PROGRAM = re.search(r"```c\n(.*?)```", (SOURCE / "README.md").read_text(), re.DOTALL).group(1)


class Package(Case):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        (self.folder / "hello.c").write_text(PROGRAM)

    def check_program(self, command, program, env=None):
        self.assertEqual(self.succeeds(command, "run", "-n", 3, program, env=env).count("the sum is 3"), 3)

    def check_pkg_config(self, prefix):
        env = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
        (command,) = re.findall(r"(?m)^cc .*pkg-config.*", (SOURCE / "docs/installing.md").read_text())
        self.succeeds("sh", "-c", f'cd "$0" && {command}', self.folder, env=env)
        self.check_program(prefix / "bin/cliq", self.folder / "a.out", env)

    def clone(self):
        if run("git", "-C", SOURCE, "rev-parse", "HEAD").returncode != 0:
            self.skipTest("this is no git checkout")
        self.succeeds("git", "clone", "--quiet", "--depth", 1, SOURCE.as_uri(), self.folder / "cliq")

    def build_with_cmake(self, finding, *options):
        (self.folder / "CMakeLists.txt").write_text(
            f"cmake_minimum_required(VERSION 3.18)\nproject(user C)\n{finding}\n"
            "foreach(library cliq cliq_static)\n"
            "  add_executable(with_${library} hello.c)\n"
            "  target_link_libraries(with_${library} cliq::${library})\n"
            "endforeach()\n"
        )
        build = self.folder / "build"
        self.succeeds("cmake", "-S", self.folder, "-B", build, *options)
        programs = ["with_cliq", "with_cliq_static"]
        self.succeeds("cmake", "--build", build, "-j", 2, "--target", *programs, timeout=800)
        return [build / program for program in programs]

    def test_an_installation_can_be_moved_and_found(self):
        self.succeeds("cmake", "--install", BUILD, "--prefix", "/opt/x", env={"DESTDIR": str(self.folder)})
        prefix = (self.folder / "opt/x").rename(self.folder / "moved")
        finding = re.search(r"find_package\(.*?\)", (SOURCE / "docs/installing.md").read_text())[0]
        for program in self.build_with_cmake(finding, f"-DCMAKE_PREFIX_PATH={prefix}"):
            self.check_program(prefix / "bin/cliq", program)
        preloaded = self.succeeds(prefix / "bin/cliq", "run", "--nccl", "-n", 1, "printenv", "LD_PRELOAD")
        self.assertIn(str(prefix / "lib/cliq/libnccl.so.2"), preloaded)

    def test_the_deb_serves_pkg_config(self):
        self.succeeds("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", self.folder)
        (deb,) = self.folder.glob("cliq_*.deb")
        self.assertIn("libc6", self.succeeds("dpkg-deb", "--field", deb, "Depends"))
        self.succeeds("dpkg-deb", "--extract", deb, self.folder)
        self.check_pkg_config(self.folder / "usr")

    def test_gcc_installs_from_git_without_the_options(self):
        self.clone()
        launcher = str(SOURCE / "tests/support/reuse-objects")
        env = {
            "MAKEFLAGS": "",
            "CC": "gcc",
            "CMAKE_C_COMPILER_LAUNCHER": launcher,
            "REUSED_BUILD": str(BUILD),
        }
        options = "CUDA=OFF", "CMAKE_OPTIONS=-DCLIQ_VERBS=OFF -DCLIQ_WERROR=ON"
        places = "PREFIX=/opt/x", f"DESTDIR={self.folder}"
        self.succeeds("make", "-C", self.folder / "cliq", "install", *options, *places, env=env, timeout=800)
        self.check_pkg_config(self.folder / "opt/x")

    def test_clang_accepts_the_optional_parts(self):
        entries = json.loads((BUILD / "compile_commands.json").read_text())
        entries = [
            entry for entry in entries if re.search(r"/src/(device|link/verbs)/\w+\.c$", entry["file"])
        ]
        self.assertTrue(entries)
        for entry in entries:
            words = shlex.split(entry["command"])
            self.succeeds("clang", *words[1 : words.index("-o")], "-Werror", "-fsyntax-only", entry["file"])

    def test_clang_builds_a_subproject_from_git_without_the_options(self):
        self.clone()
        options = ["-DCMAKE_C_COMPILER=clang", "-DCLIQ_CUDA=OFF", "-DCLIQ_VERBS=OFF", "-DCLIQ_WERROR=ON"]
        for program in self.build_with_cmake("add_subdirectory(cliq)", *options):
            self.check_program(CLIQ, program)
        self.assertIn("CMAKE_BUILD_TYPE:STRING=\n", (self.folder / "build/CMakeCache.txt").read_text())

    def test_all_parts_have_one_version(self):
        version = self.succeeds(CLIQ, "--version").split()[1]
        self.assertTrue((BUILD / f"lib/libcliq.so.{version}").exists())
        self.assertIn(f'version = "{version}"', (SOURCE / "pyproject.toml").read_text())

    def test_the_man_page_has_every_command_and_option(self):
        page = (SOURCE / "docs/cliq.1").read_text().replace("\\-", "-")
        commands = re.findall(r"(?m)^(?:usage:)? +cliq ([a-z]+) ", self.succeeds(CLIQ, "--help"))
        self.assertGreaterEqual(len(commands), 5)
        for command in commands:
            self.assertIn(f'.SS "cliq {command}', page)
            for option in re.findall(r"--[a-z-]+", self.succeeds(CLIQ, command, "--help")):
                self.assertIn(option, page)


if __name__ == "__main__":
    unittest.main()
