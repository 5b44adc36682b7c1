"""A trainer sends fresh weights to an inference process that was started apart from it, in either order.

    python send_weights.py serve ID_FILE &
    python send_weights.py train ID_FILE

The server computes straight from one slot of a window, while the trainer puts the next version in the other.
Both print each version's loss on the same inputs. With a GPU, the weights never leave it.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import cliq
import cliq.torch

TRAINER, SERVER = 0, 1
SLOTS, VERSIONS, STEPS = 2, 5, 40


def loss_of(model: nn.Module, inputs: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(inputs), (3 * inputs).sin())


def report(version: int, model: nn.Module, device: str) -> None:
    with torch.no_grad():
        loss = loss_of(model, torch.linspace(-1, 1, 101, device=device)[:, None])
    print(f"version {version}: loss {loss:.6f}", flush=True)


def train(model: nn.Module, window: cliq.torch.Window, device: str) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for version in range(VERSIONS):
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, torch.rand(64, 1, device=device) * 2 - 1).backward()
            optimizer.step()
        weights = parameters_to_vector(model.parameters())
        if version >= SLOTS:
            window.wait_signal(SERVER)  # it has done with this slot
        window.put(weights, SERVER, offset=version % SLOTS * len(weights), signal=0)
        report(version, model, device)


def serve(model: nn.Module, window: cliq.torch.Window, device: str) -> None:
    for version in range(VERSIONS):
        window.wait_signal(TRAINER)
        vector_to_parameters(window.tensor[version % SLOTS], model.parameters())  # views, not copies
        report(version, model, device)
        window.signal(TRAINER)


def publish_id(path: Path) -> bytes:
    group_id = cliq.create_id()
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:  # which only its owner can read
        file.write(group_id)
    os.replace(file.name, path)
    return group_id


def take_id(path: Path) -> bytes:
    deadline = time.monotonic() + 600
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    group_id = path.read_bytes()
    path.unlink()
    return group_id


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=("train", "serve"))
    parser.add_argument("id_file", type=Path)
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options = parser.parse_args()

    rank, meet, act = (TRAINER, take_id, train) if options.role == "train" else (SERVER, publish_id, serve)
    group = cliq.torch.join(meet(options.id_file), rank, 2)
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(1, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
    count = sum(parameter.numel() for parameter in model.parameters())
    window = cliq.torch.Window((SLOTS, count), device=options.device, group=group)
    act(model.to(options.device), window, options.device)
    group.barrier().wait()
    group.shutdown()


if __name__ == "__main__":
    main()
