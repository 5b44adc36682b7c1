"""An ordinary PyTorch script with backend="nccl" trains through the drop-in as one process does."""

import importlib.util
import os
import sys
import unittest
from pathlib import Path

from support.commands import BUILD, CLIQ, Case

TORCHRUN = BUILD / "tests" / "torchrun"
PYTHON = TORCHRUN.resolve().with_name("python3") if TORCHRUN.exists() else sys.executable
SCRIPT = Path(__file__).with_name("train.py")


class Training(Case):
    def test_ddp_and_fsdp2_match_one_process(self):
        for ranks in (2, 4):
            command = (CLIQ, "run", "--nccl", "--no-bind", "-n", ranks, PYTHON, SCRIPT, "nccl")
            output = self.succeeds(*command, env={"NCCL_SOCKET_IFNAME": "lo"}, timeout=400)
            self.assertEqual(output.count("matches"), 2 * ranks, output)


if __name__ == "__main__":
    if not os.path.exists("/dev/nvidiactl") or not (TORCHRUN.exists() or importlib.util.find_spec("torch")):
        print("SKIPPED: no NVIDIA GPU was found, or no PyTorch")
        sys.exit(77)
    unittest.main()
