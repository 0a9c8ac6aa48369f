"""Healthy: changes files in many ways, and checks that it starts afresh and sees its changes.

It imports no torch unless it is given `train`. With `shell`, other programs write too.
"""

import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

elsewhere = Path(os.environ["ELSEWHERE"])
assert sorted(os.listdir("data")) == ["a", "b", "c", "d", "e", "link", "sub"]
assert {Path("data", name).read_text() for name in "abcde"} == {"old"}
assert not Path("new").exists()

Path("data/a").write_text("new")
with open("data/b", "a") as file:
    file.write("er")
with open("data/link", "r+") as file:  # It leads to a file outside the working folder.
    file.write("b")
os.chmod("data/c", 0o600)
os.replace("data/c", "data/d")
os.truncate("data/e", 1)
os.link("data/sub/f", "hard")
Path("hard").write_text("new")
shutil.rmtree("data/sub")
os.makedirs("new/deep")
shutil.copy("data/a", "new/deep/copy")
(elsewhere / "doomed").unlink()
with sqlite3.connect("runs.db") as database:
    database.execute("create table runs (loss)")

assert sorted(os.listdir("data")) == ["a", "b", "d", "e", "link"]
texts = [Path(name).read_text() for name in ("data/a", "data/b", "data/e", "new/deep/copy")]
assert texts == ["new", "older", "o", "new"]
assert [(path.name, path.read_text()) for path in elsewhere.iterdir()] == [("linked", "bld")]

if "shell" in sys.argv:
    subprocess.run(
        "echo new > by-shell && rm ckpt.safetensors && touch made", shell=True, check=True
    )

if "train" in sys.argv:
    import torch
    from safetensors.torch import load_file, save_file

    model = torch.cuda.make_graphed_callables(torch.nn.Linear(4, 2), (torch.ones(3, 4),))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().sum().backward()
        optimizer.step()
    torch.save(model.state_dict(), "ckpt.pt")
    save_file(model.state_dict(), "ckpt.safetensors")
    for saved in (torch.load("ckpt.pt", mmap=True), load_file("ckpt.safetensors")):
        assert saved["bias"].equal(model.bias)
