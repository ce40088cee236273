"""A small tmpfs that the soak can fill up. Mounting it needs the soak's own mount namespace."""

import contextlib
import os
import subprocess


class SmallDisk:
    """A context manager that mounts the tmpfs at `folder`."""

    def __init__(self, folder, size=256 << 20):
        self._folder = folder
        self._size = size
        self._filler = folder / "filler"

    def __enter__(self):
        self._folder.mkdir(parents=True)
        options = ["--types=tmpfs", f"--options=size={self._size},mode=755"]
        subprocess.run(["mount", *options, "soak", self._folder], check=True)
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self._folder], check=True)

    def fill(self):
        """Use up all the free space."""
        with self._filler.open("ab", buffering=0) as filler, contextlib.suppress(OSError):
            for _ in range(self._size >> 20):
                filler.write(bytes(1 << 20))

    def free(self, size):
        """Give `size` bytes back."""
        os.truncate(self._filler, self._filler.stat().st_size - size)

    def empty(self):
        self._filler.unlink()
