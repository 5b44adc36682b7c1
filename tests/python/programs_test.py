"""The examples and the benchmark, started as their users start them."""

import json
import os
import re
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ranks import DEVICE
from support.commands import SOURCE, Case, run

EXAMPLES = SOURCE / "examples" / "python"
# What the transformers library generates greedily from the example's prompt.
CONTINUATION = "is to use the same data structure.\n\nThe first step is to create a new file"


def download_gpt2():
    sys.path.append(str(EXAMPLES))
    try:
        from gpt2 import MODEL, find_model

        for _ in range(3):
            try:
                return find_model(MODEL)
            except Exception as error:
                print(error)
        return find_model(MODEL)
    except Exception as error:
        if os.environ.get("CI") == "true":
            raise
        print(f"SKIPPED: GPT-2 cannot be had: {error}".splitlines()[0])
        raise unittest.SkipTest from error


def invent_gpt2(folder):
    """A small one with random weights, for machines that have a GPU but no network."""
    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    shapes = {"wte.weight": (101, 32), "wpe.weight": (64, 32), "ln_f.weight": (32,), "ln_f.bias": (32,)}
    layer = {"ln_1": (32,), "ln_2": (32,), "attn.c_attn": (32, 96), "attn.c_proj": (32, 32)}
    for name, shape in {**layer, "mlp.c_fc": (32, 128), "mlp.c_proj": (128, 32)}.items():
        for index in range(2):
            shapes |= {f"h.{index}.{name}.weight": shape, f"h.{index}.{name}.bias": shape[-1:]}
    torch.manual_seed(0)
    save_file({name: torch.randn(shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    config = {"n_head": 4, "n_embd": 32, "n_layer": 2, "n_positions": 64, "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(101)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class Programs(Case):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def test_gpt2_gives_the_same_tokens_on_two_ranks(self):
        model = download_gpt2() if DEVICE == "cpu" else invent_gpt2(self.folder)
        example = EXAMPLES / "gpt2.py", "--model", model, "--device", DEVICE, "--tokens", 18
        torchrun = (
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
            "--nproc-per-node",
            2,
        )
        alone, shared = (
            self.succeeds(sys.executable, *way, *example).split("\n", 2) for way in ((), torchrun)
        )
        self.assertIn("a second on 2 ranks", shared[0])
        self.assertEqual(len(json.loads(shared[1])), 18)
        self.assertEqual(shared[1:], alone[1:])
        if DEVICE == "cpu":
            self.assertIn(CONTINUATION, shared[2])

    def test_the_server_computes_with_each_version_of_the_weights(self):
        def play(role):
            return self.succeeds(
                sys.executable, EXAMPLES / "send_weights.py", role, self.folder / "id", "--device", DEVICE
            )

        with ThreadPoolExecutor() as pool:
            trained, served = (
                [*map(float, re.findall(r"loss (\S+)", out))] for out in pool.map(play, ("train", "serve"))
            )
        self.assertEqual(len(set(served)), 5)
        self.assertLess(served[-1], served[0] / 2)
        for theirs, ours in zip(trained, served, strict=True):
            self.assertAlmostEqual(theirs, ours, delta=3e-6)  # kernels may differ with the weights' alignment

    def test_the_benchmark_goes_on_where_the_model_cannot_be_had(self):
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(self.folder), "HF_HUB_CACHE": str(self.folder)}
        bench = sys.executable, SOURCE / "bench" / "pytorch.py", "--device", DEVICE, "--rounds", 1
        result = run(*bench, "--parts", "gpt2", "binding", env=offline)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("Leaving out GPT-2", result.stderr)
        self.assertIn("binding", result.stdout)

    def test_the_benchmark(self):
        options = (
            "--json",
            "--rounds",
            1,
            "--sizes",
            8,
            40000,
            "--tokens",
            3,
            "--model",
            invent_gpt2(self.folder),
        )
        output = self.succeeds(sys.executable, SOURCE / "bench" / "pytorch.py", "--device", DEVICE, *options)
        rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        cases = " ".join(row["case"] for row in rows)
        self.assertRegex(cases, "binding.* 8 B.* 40000 B.*DDP.*GPT-2")
        self.assertEqual(
            [list(row["microseconds"]) for row in rows[1:]], [["cliq", "gloo"]] * (len(rows) - 1)
        )
