"""Installs cliq outside the checkout in each way, and builds and runs the README's program against it."""

import re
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
        for program in self.build_with_cmake(
            "find_package(cliq 1.0 REQUIRED)", f"-DCMAKE_PREFIX_PATH={prefix}"
        ):
            self.check_program(prefix / "bin/cliq", program)
        preloaded = self.succeeds(prefix / "bin/cliq", "run", "--nccl", "-n", 1, "printenv", "LD_PRELOAD")
        self.assertIn(str(prefix / "lib/cliq/libnccl.so.2"), preloaded)

    def test_the_deb_serves_pkg_config(self):
        self.succeeds("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", self.folder)
        (deb,) = self.folder.glob("cliq_*.deb")
        self.assertIn("libc6", self.succeeds("dpkg-deb", "--field", deb, "Depends"))
        self.succeeds("dpkg-deb", "--extract", deb, self.folder)
        prefix = self.folder / "usr"
        env = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
        flags = self.succeeds("pkg-config", "--cflags", "--libs", "cliq", env=env).split()
        self.succeeds("cc", self.folder / "hello.c", *flags, "-o", self.folder / "hello")
        self.check_program(prefix / "bin/cliq", self.folder / "hello", env)

    def test_clang_builds_a_subproject_from_git_without_the_options(self):
        if run("git", "-C", SOURCE, "rev-parse", "HEAD").returncode != 0:
            self.skipTest("this is no git checkout")
        self.succeeds("git", "clone", "--quiet", "--depth", 1, SOURCE.as_uri(), self.folder / "cliq")
        options = ["-DCMAKE_C_COMPILER=clang", "-DCLIQ_CUDA=OFF", "-DCLIQ_VERBS=OFF", "-DCLIQ_WERROR=ON"]
        for program in self.build_with_cmake("add_subdirectory(cliq)", *options):
            self.check_program(CLIQ, program)
        self.assertIn("CMAKE_BUILD_TYPE:STRING=\n", (self.folder / "build/CMakeCache.txt").read_text())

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
