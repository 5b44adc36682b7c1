"""The drop-in against NVIDIA's header and library, which come with PyTorch, and against PyTorch itself."""

import ctypes
import os
import re
import tempfile
import unittest
from pathlib import Path

from support.commands import BUILD, CLIQ, SOURCE, Case, run

OWN = SOURCE / "compat" / "nccl"
LIBRARY = BUILD / "lib" / "cliq" / "libnccl.so.2"
PYTHON = (BUILD / "tests" / "torchrun").resolve().with_name("python3")
WHERE = "import sysconfig; print(sysconfig.get_path('purelib'))"
NVIDIA = Path(run(PYTHON, "-c", WHERE).stdout.strip(), "nvidia")
INVALID_USAGE = 5


def has_nccl_2_32():
    header = NVIDIA / "nccl" / "include" / "nccl.h"
    return header.exists() and re.search(r"define NCCL_VERSION_CODE 232\d\d", header.read_text())


def exports(library):
    return {line.split()[-1] for line in run("nm", "-D", "--defined-only", library).stdout.splitlines()}


def declared_facts():
    """An expression for every number that abi_types.h fixes, and for the size of each struct that grows."""
    text = (OWN / "abi_types.h").read_text()
    fixed, growing = re.findall(r"#define (\w+)", text), []
    for match in re.finditer(r"typedef (enum|struct) \{(.*?)\} (\w+);", text, re.DOTALL):
        kind, body, name = match.groups()
        (growing if "size_t size;" in body else fixed).append(f"sizeof({name})")
        fixed.append(f"alignof({name})")
        if kind == "enum":
            fixed += [item.split()[0] for item in body.split(",")]
        for field in re.findall(r"(\w+)(?:\[\d+\])?;", body):
            fixed += [f"offsetof({name}, {field})", f"sizeof({name}::{field})"]
    return fixed, growing


@unittest.skipUnless(os.environ.get("CI") == "true" or has_nccl_2_32(), "PyTorch came without NCCL 2.32")
class AgainstNvidia(Case):
    def evaluate(self, headers, expressions):
        """Also declares the drop-in's calls, which the compiler refuses if the headers have other types."""
        lines = [f"#include <{header}>" for header in ("cstddef", "cstdio", *headers)]
        lines += ['extern "C" {', "#include <abi_calls.h>", "}", "int main() {"]
        lines += [f'printf("%lld\\n", (long long)({expression}));' for expression in expressions]
        folders = (OWN, NVIDIA / "nccl" / "include", *NVIDIA.glob("cu*/include"))
        with tempfile.TemporaryDirectory() as folder:
            command = ("g++", *(f"-I{path}" for path in folders), "-xc++", "-", "-o", f"{folder}/probe")
            self.succeeds(*command, stdin="\n".join([*lines, "}"]))
            return dict(zip(expressions, map(int, self.succeeds(f"{folder}/probe").split())))

    def test_types_values_and_prototypes_are_the_same(self):
        fixed, growing = declared_facts()
        self.assertLessEqual(
            {"ncclAvg", "offsetof(ncclConfig_t, blocking)", "sizeof(ncclUniqueId)"}, {*fixed}
        )
        ours = self.evaluate(["abi_types.h"], fixed + growing)
        theirs = self.evaluate(["nccl.h", "nccl_device/host.h"], fixed + growing)
        self.assertEqual({key: ours[key] for key in fixed}, {key: theirs[key] for key in fixed})
        for key in growing:
            self.assertLessEqual(ours[key], theirs[key], key)

    def test_the_exports_are_the_same(self):
        self.assertEqual(exports(LIBRARY), exports(NVIDIA / "nccl" / "lib" / "libnccl.so.2"))
        self.assertIn("soname: [libnccl.so.2]", self.succeeds("readelf", "-d", LIBRARY))


class Clients(Case):
    def test_every_call_works_or_is_refused_by_name_and_listed(self):
        nccl = ctypes.CDLL(str(LIBRARY))
        nccl.ncclGetLastError.restype = ctypes.c_char_p
        declared = (OWN / "abi_calls.h").read_text()
        working = set(re.findall(r"\b(nccl\w+)\(", declared))
        for name in re.findall(r"^NCCL_COLLECTIVE\((\w+)", declared, re.MULTILINE):
            working |= {f"nccl{name}", f"nccl{name}Config"}
        refused = {name for name in exports(LIBRARY) - working if re.match("nccl(?!ResetDebugInit)", name)}
        manual = (SOURCE / "docs" / "nccl.md").read_text().partition("## Refused calls")[2]
        self.assertEqual(set(re.findall(r"`(nccl\w+)`", manual.partition("\n|")[2])) - working, refused)
        for name in refused:
            nccl.ncclGroupStart()
            result = getattr(nccl, name)(None, None, None, None)
            self.assertIn(f"{name}: not supported", nccl.ncclGetLastError(None).decode())
            if not re.match("ncclTeam|ncclLLA2ACalcSlots|ncclParamDumpAll", name):
                self.assertEqual(result, INVALID_USAGE, name)
            nccl.ncclGroupEnd()

    def test_a_cuda_build_of_pytorch_imports_and_calls_it(self):
        script = """
import torch, torch.cuda.nccl, torch.distributed
assert torch.version.cuda and torch.distributed.is_nccl_available()
print(torch.cuda.nccl.unique_id()[:4].decode())"""
        env = {"LD_BIND_NOW": "1", "CLIQ_LINKS": "shm"}
        self.assertEqual(self.succeeds(CLIQ, "run", "--nccl", "-n1", PYTHON, "-c", script, env=env), "cliq\n")


if __name__ == "__main__":
    unittest.main()
