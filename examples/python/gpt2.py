"""Generates text with GPT-2, tensor-parallel: ranks share out the heads, hidden units and words.

    python gpt2.py                               one process
    torchrun --nproc_per_node 2 gpt2.py          the same tokens from two

It needs huggingface-hub, safetensors and tokenizers, and downloads the model (550 MB) unless given a folder.
"""

import argparse
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

import cliq.torch  # noqa: F401

MODEL = "openai-community/gpt2"


def find_model(name: str) -> Path:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(name if os.path.isdir(name) else snapshot_download(name, allow_patterns=files))


class Model:
    """One rank's share. Without a group, that is all of it."""

    def __init__(self, folder: Path, device: torch.device, group: dist.ProcessGroup | None) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.device, self.group = device, group
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self.heads, uneven = divmod(self.config["n_head"], self.size)
        if uneven:
            raise SystemExit(f"{self.size} ranks cannot share {self.config['n_head']} heads")
        self.weights = {
            name.removeprefix("transformer."): self.share_of(name, whole).contiguous().to(device)
            for name, whole in load_file(folder / "model.safetensors").items()
        }
        self.words = self.weights["wte.weight"].tensor_split(self.size)

    def share_of(self, name: str, whole: Tensor) -> Tensor:
        if "c_attn" in name:  # queries, keys and values side by side
            return whole.unflatten(-1, (3, self.size, -1))[..., self.rank, :].flatten(-2)
        if "c_fc" in name:
            return whole.chunk(self.size, -1)[self.rank]
        return whole.chunk(self.size)[self.rank] if name.endswith("c_proj.weight") else whole

    def norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return layer_norm(x, weight.shape, weight, bias, self.config["layer_norm_epsilon"])

    def spread(self, name: str, x: Tensor) -> Tensor:
        return torch.addmm(self.weights[f"{name}.bias"], x, self.weights[f"{name}.weight"])

    def collect(self, name: str, x: Tensor) -> Tensor:
        total = x @ self.weights[f"{name}.weight"]
        if self.group:
            dist.all_reduce(total, group=self.group)
        return total + self.weights[f"{name}.bias"]

    def attend(self, layer: str, x: Tensor, cache: Tensor) -> Tensor:
        """The last rows of the cache are for x, which is the whole prompt or one token."""
        parts = self.spread(f"{layer}.attn.c_attn", x).view(len(x), 3, self.heads, -1).permute(1, 2, 0, 3)
        cache[:, :, -len(x) :] = parts[1:]
        mixed = scaled_dot_product_attention(parts[:1], cache[:1], cache[1:], is_causal=len(x) > 1)
        return self.collect(f"{layer}.attn.c_proj", mixed[0].transpose(0, 1).flatten(1))

    def best_word(self, x: Tensor) -> Tensor:
        score, word = (self.words[self.rank] @ x).max(0)
        offers = x.new_zeros(self.size, 2)
        offers[self.rank] = torch.stack([score, word + sum(map(len, self.words[: self.rank]))])
        if self.group:
            dist.all_reduce(offers, group=self.group)
        return offers[offers[:, 0].argmax(0, keepdim=True), 1].long()

    def generate(self, prompt: list[int], count: int) -> list[int]:
        length, depth = len(prompt) + count, self.config["n_embd"] // self.config["n_head"]
        if not prompt or count < 1 or length > self.config["n_positions"]:
            raise SystemExit(
                f"give a prompt and a count that add up to at most {self.config['n_positions']} tokens"
            )
        caches = torch.empty(self.config["n_layer"], 2, self.heads, length, depth, device=self.device)
        fresh, made = torch.tensor(prompt, device=self.device), []
        for end in range(len(prompt), length):
            x = self.weights["wte.weight"][fresh] + self.weights["wpe.weight"][end - len(fresh) : end]
            for index, cache in enumerate(caches):
                layer = f"h.{index}"
                x += self.attend(layer, self.norm(f"{layer}.ln_1", x), cache[:, :, :end])
                hidden = gelu(
                    self.spread(f"{layer}.mlp.c_fc", self.norm(f"{layer}.ln_2", x)), approximate="tanh"
                )
                x += self.collect(f"{layer}.mlp.c_proj", hidden)
            fresh = self.best_word(self.norm("ln_f", x[-1]))
            made.append(fresh)
        if self.group:
            dist.barrier(self.group)  # raises any fault that the GPU has met
        return list(torch.cat(made).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="a name at Hugging Face, or a folder")
    parser.add_argument("--prompt", default="The fastest way to move data between two processes is")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--backend", default="cliq")
    options = parser.parse_args()

    if options.device == "cuda":  # ranks may share a GPU
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if "RANK" in os.environ:
        dist.init_process_group(options.backend)
    folder = find_model(options.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from version 1 of tokenizers
        tokenizer = tokenizer.compile()
    model = Model(folder, torch.device(options.device), dist.group.WORLD)
    prompt = [int(token) for token in tokenizer.encode(options.prompt).ids]

    with torch.inference_mode():
        model.generate(prompt, 1)  # so that set-up is not timed
        start = time.perf_counter()
        tokens = model.generate(prompt, options.tokens)
    if model.rank == 0:
        print(f"{options.tokens / (time.perf_counter() - start):.1f} tokens a second on {model.size} ranks")
        print(tokens)
        print(tokenizer.decode(prompt + tokens))
    if model.group:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
