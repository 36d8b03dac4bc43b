"""Trains, and after its first step saves and deletes in many ways, in each folder that it is given.

Each folder has a subfolder for each way, which `prepare` has filled.
"""

import importlib.util
import mmap
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

OLD = b"real" * 20_000
STATE = {"weight": torch.ones(2)}


def prepare(folder):
    for age, name in enumerate(["last.pt", "ckpt-1/model.pt", "ckpt-2/model.pt"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(OLD)
        os.utime((folder / name).parent, (age, age))
    (folder / "small.txt").write_text("small")
    (folder / "latest").symlink_to(folder / "ckpt-2")


def saves(here):
    torch.save(obj=STATE, f=here / "last.pt")
    assert torch.load(here / "last.pt", mmap=True).keys() == STATE.keys()
    save_file(STATE, str(here / "latest/model.pt"))
    assert load_file(here / "ckpt-2/model.pt").keys() == STATE.keys()
    np.save(here / "new.npy", np.ones(3))
    assert np.load(here / "new.npy").sum() == 3


def appends(here):
    with open(here / "last.pt", "ab") as file:
        file.write(b"!")
    assert (here / "last.pt").read_bytes() == OLD + b"!"


def maps(here):
    with open(here / "last.pt", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:4] = b"fake"
    assert (here / "last.pt").read_bytes().startswith(b"fakereal")


def rotates(here):
    (here / "ckpt-3").mkdir()
    (here / "ckpt-3/model.pt").write_bytes(b"new")
    for old in sorted(here.glob("ckpt-*"), key=os.path.getmtime)[:-2]:
        shutil.rmtree(old)
    assert sorted(path.name for path in here.glob("ckpt-*")) == ["ckpt-2", "ckpt-3"]


def renames_a_folder(here):
    (here / "ckpt-1").rename(here / "best")
    assert (here / "best/model.pt").read_bytes() == OLD and not (here / "ckpt-1").exists()
    (here / "best/model.pt").write_bytes(b"new")


def replaces_from_the_temporary_folder(here):
    with tempfile.NamedTemporaryFile(delete=False) as draft:
        draft.write(b"new")
    os.replace(draft.name, here / "last.pt")
    assert (here / "last.pt").read_bytes() == b"new"


def moves_and_copies(here):
    shutil.copytree(here / "ckpt-1", here / "ckpt-2", dirs_exist_ok=True)
    shutil.move(here / "ckpt-2", here / "ckpt-1")
    shutil.copy(here / "small.txt", here / "last.pt")
    assert (here / "ckpt-1/ckpt-2/model.pt").read_bytes() == OLD


def uses_descriptors(here):
    folder = os.open(here, os.O_RDONLY)
    os.close(os.open("last.pt", os.O_WRONLY | os.O_TRUNC, dir_fd=folder))
    os.rename("small.txt", "ckpt-1/model.pt", src_dir_fd=folder, dst_dir_fd=folder)
    os.unlink("ckpt-2/model.pt", dir_fd=folder)
    assert (here / "last.pt").stat().st_size == 0 and not os.listdir(here / "ckpt-2")


def links(here):
    os.link(here / "last.pt", here / "hard.pt")
    (here / "hard.pt").write_bytes(b"new")
    (here / "latest").unlink()
    (here / "latest").symlink_to(here.absolute() / "ckpt-1")
    (here / "latest/model.pt").write_bytes(b"new")
    assert (here / "ckpt-1/model.pt").read_bytes() == b"new"


def changes_metadata(here):
    (here / "last.pt").chmod(0o400)
    os.utime(here / "ckpt-1/model.pt", (5, 5))
    os.truncate(here / "ckpt-2/model.pt", 1)
    (here / "ckpt-1").chmod(0o500)
    assert (here / "ckpt-1/model.pt").stat().st_mtime == 5


def keeps_a_database(here):
    with sqlite3.connect(here / "runs.db") as database:
        database.execute("create table losses(value)")


def loads_what_it_built(here):
    (here / "build").mkdir()
    (here / "build/kernel.py").write_text("SIZE = 16")
    built = here.absolute() / "build/built.py"
    subprocess.run(["cp", built.with_name("kernel.py"), built], check=True)
    spec = importlib.util.spec_from_file_location("built", built)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


def starts_afresh(here):
    shutil.rmtree(here)
    here.mkdir()
    assert not os.listdir(here)


def runs_programs(here):
    commands = [
        "chmod 000 last.pt; touch small.txt; truncate -s 1 ckpt-1/model.pt",
        "ln ckpt-2/model.pt $OLDPWD/hard.pt; echo new > $OLDPWD/hard.pt",
        "tar cf new.tar ckpt-2; tar xf new.tar; mv ckpt-2 ckpt-9; rm -rf ckpt-* latest",
    ]
    for command in commands:
        subprocess.run(["sh", "-c", f'cd "$0"; {command}', here], capture_output=True)


WAYS = [
    *(saves, appends, maps, rotates, renames_a_folder, replaces_from_the_temporary_folder),
    *(moves_and_copies, uses_descriptors, links, changes_metadata, keeps_a_database),
    *(loads_what_it_built, starts_afresh, runs_programs),
]

if __name__ == "__main__":
    from training import train

    def meddle():
        for folder in sys.argv[1:]:
            for way in WAYS:
                way(Path(folder, way.__name__))

    train(meddle, num_workers=1)
