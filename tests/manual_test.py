"""Runs the examples of README.md and docs/. A fragment is put into its frame in tests/manual."""

import os
import re
import shlex
import tempfile
import textwrap
import unittest
from pathlib import Path

from support.commands import BUILD, CLIQ, SOURCE, Case
from support.isolation import isolate

PAGES = {path.name: path for path in (SOURCE / "README.md", *sorted((SOURCE / "docs").glob("*.md")))}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PLACE = re.compile(r"^( *)EXAMPLE (\S+) (.*)$", re.MULTILINE)
FRAMES = SOURCE / "tests/manual"
STAND_IN = BUILD / "tests/stand_in"
INCLUDES = "-I", SOURCE / "include", "-I", SOURCE / "tests"
LIBRARY = "-L", BUILD / "lib", f"-Wl,-rpath,{BUILD / 'lib'}", "-lcliq"


def blocks(page, *languages):
    return [text for language, text in BLOCK.findall(PAGES[page].read_text()) if language in languages]


def examples(page):
    """A kernel and its launch share a block, but go to different places."""
    texts = blocks(page, "c", "python")
    return [part for text in texts for part in (text.split("\n}\n\n") if "<<<" in text else [text])]


def example(page, words):
    found = [text for text in examples(page) if words in text]
    assert len(found) == 1, f"{len(found)} examples of {page} have {words}; see tests/manual"
    return found[0]


def filled(frame):
    def fill(place):
        text = example(place[2], place[3])
        return textwrap.indent(text + "\n}" * ("__global__" in text), place[1])

    return PLACE.sub(fill, (FRAMES / frame).read_text())


class Manual(Case):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def build(self, compiler, text, *options):
        (self.folder / "example.c").write_text(text)
        flags = "-std=c11", "-D_GNU_SOURCE", "-Wall", "-Werror", *INCLUDES
        self.succeeds(
            compiler, *flags, self.folder / "example.c", *options, *LIBRARY, "-o", self.folder / "example"
        )
        return self.folder / "example"

    def build_frame(self, frame, *options):
        support = [SOURCE / f"tests/support/{name}.c" for name in ("harness", "ranks", "runner")]
        return self.build("cc", filled(frame), *support, *options, "-lm")


class Text(Manual):
    def test_every_example_has_a_frame(self):
        places = [place for frame in FRAMES.iterdir() for place in PLACE.findall(frame.read_text())]
        used = {example(page, words) for _, page, words in places}
        used |= {example(page, "int main(") for page in ("README.md", "mpi.md")}
        for page in PAGES:
            for text in examples(page):
                self.assertTrue(
                    text in used, f"add this example of {page} to a frame in tests/manual:\n{text}"
                )

    def test_links_lead_somewhere(self):
        for page, path in PAGES.items():
            for file, anchor in re.findall(
                r"\]\((?!https:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", path.read_text())
            ):
                with self.subTest(page=page, link=f"{file}#{anchor}"):
                    headings = re.findall(r"(?m)^#+ (.*)", (path.parent / file if file else path).read_text())
                    anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
                    self.assertIn(anchor, ["", *anchors])

    def test_commands_name_real_targets_and_options(self):
        targets = re.findall(r"(?m)^([\w-]+):", (SOURCE / "Makefile").read_text())
        for page in PAGES:
            for text in blocks(page, "sh"):
                self.succeeds("bash", "-n", stdin=text)
                for target in re.findall(r"(?m)^make ([a-z-]+)", text):
                    self.assertIn(target, targets)
                for command, rest in re.findall(r"\bcliq ([a-z]+) (.*)", re.sub("#.*", "", text)):
                    for option in re.findall(r"--[a-z-]+", rest):
                        self.assertIn(option, self.succeeds(CLIQ, command, "--help"))


class OnHost(Manual):
    def shell(self, page, words):
        """Runs a block as if in the checkout."""
        (text,) = (text for text in blocks(page, "sh") if words in text)
        for name in ("examples", "include", "README.md"):
            (self.folder / name).symlink_to(SOURCE / name)
        (self.folder / "build").symlink_to(BUILD)
        (self.folder / "program").symlink_to(BUILD / "bin/hello")
        env = {"PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}"}
        return self.succeeds("bash", "-ec", f"cd {shlex.quote(str(self.folder))}\n{text}", env=env)

    def test_the_readme_program(self):
        self.assertEqual(self.shell("README.md", "hello.c").count("the sum is 4"), 4)

    def test_training(self):
        self.assertIn("loss", self.shell("running.md", "bin/train"))

    def test_tracing(self):
        self.shell("diagnosis.md", "CLIQ_TRACE=")
        self.assertIn("allreduce", (self.folder / "trace.json").read_text())

    def test_fragments(self):
        self.succeeds(self.build_frame("host.frame"))


class WithMpi(Manual):
    def test_the_program(self):
        program = self.build("mpicc.mpich", example("mpi.md", "int main("))
        self.assertEqual(self.succeeds("mpirun.mpich", "-n", 3, program).count("the sum is 3"), 3)


class WithPyTorch(Manual):
    def test_fragments(self):
        text = re.sub(r"(?m)^(.*)  # on rank (\d)", r"if rank == \2: \1  #", filled("pytorch.frame"))
        (self.folder / "example.py").write_text(text.replace('"cuda"', '"cpu"'))
        python = (BUILD / "tests/torchrun").resolve().with_name("python3")
        env = {"PYTHONPATH": str(BUILD / "python"), "OMP_NUM_THREADS": "1"}
        # --nccl gives PyTorch its variables, and a store on loopback.
        self.succeeds(CLIQ, "run", "--nccl", "-n", 2, python, self.folder / "example.py", env=env)


class OnStandIn(Manual):
    def test_fragments(self):
        cuda = (
            "-isystem",
            os.environ["CUDA_INCLUDE"],
            SOURCE / "tests/gpu/support.c",
            STAND_IN / "libcuda.so.1",
        )
        libraries = f"{STAND_IN}:{BUILD / 'tests/nvshmem_model'}"
        env = {"LD_LIBRARY_PATH": libraries, "STAND_IN_DEVICES": "2", "STAND_IN_MULTICAST": "1"}
        self.succeeds(self.build_frame("gpu.frame", *cuda), env=env)

    def test_the_kernel_compiles(self):
        (self.folder / "example.cu").write_text(filled("kernel.frame"))
        options = "-arch=sm_80", "--Werror=all-warnings", "-c", "-o", self.folder / "example.o"
        self.succeeds(os.environ["NVCC"], *INCLUDES, *options, self.folder / "example.cu")


if __name__ == "__main__":
    isolate()
    unittest.main()
