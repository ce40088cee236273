"""Prints THIRD-PARTY-NOTICES.txt: the licences of everything that is linked into the wheel."""

from __future__ import annotations

import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

HEADER = """\
The native module of saltext-hotpath contains the software that is named below. Each list is
followed by its licence. Where the Apache License 2.0 is on offer we take it: see LICENSE.
The source of each is in the crate of that name and version, or for a C library in the crate that
is named beside it.

A wheel that is built with zig also contains LLVM's libc++, libc++abi and libunwind, under the
Apache License 2.0 with LLVM Exceptions.
"""

#: The bundled C libraries: the crate that contains each, and its licence files in that crate.
BUNDLED = {
    "libgit2": ("libgit2-sys", ["libgit2/COPYING"]),
    "libssh2": ("libssh2-sys", ["libssh2/COPYING"]),
    "libzmq": ("zeromq-src", ["vendor/COPYING.LESSER", "vendor/COPYING"]),
    "OpenSSL": ("openssl-src", []),
    "zlib": ("libz-sys", ["src/zlib/LICENSE"]),
}
APACHE = "Apache License, Version 2.0"


def cargo(command: str) -> str:
    return subprocess.check_output(
        ["cargo", *command.split(), "--quiet", "--locked", "--all-features"], text=True
    )


def text_of(files: list[Path]) -> str:
    texts = (file.read_text(encoding="utf-8").replace("\f", "") for file in files)
    lines = (line.rstrip() for text in texts for line in [*text.splitlines(), ""])
    return "\n".join(lines).strip("\n")


def licences() -> Iterator[tuple[str, str]]:
    """Yield each component with the text of its licence."""
    target = "x86_64-unknown-linux-gnu"
    metadata = json.loads(cargo(f"metadata --format-version 1 --filter-platform {target}"))
    crates = metadata["packages"]
    tree = cargo(f"tree --edges normal,no-proc-macro --prefix none --target {target}")
    linked = set(re.findall(r"^(\S+) v(\S+)", tree, re.MULTILINE))
    for crate in crates:
        name, folder = f"{crate['name']} {crate['version']}", Path(crate["manifest_path"]).parent
        for library, (source_crate, files) in BUNDLED.items():
            if source_crate == crate["name"]:
                yield f"{library} ({name})", text_of([folder / file for file in files]) or APACHE
        if crate["source"] is None or (crate["name"], crate["version"]) not in linked:
            continue
        if "Apache-2.0" in crate["license"] and " AND " not in crate["license"]:
            yield name, APACHE
        elif text := text_of(sorted(folder.glob("LICENSE*"))):
            yield name, text
        else:
            raise SystemExit(f"{name} ({crate['license']}) ships no licence file")
    yield "The Rust standard library", APACHE


def main() -> None:
    components = defaultdict(list)
    for name, text in sorted(licences()):
        components[text].append(name)
    print(HEADER, end="")
    for text, names in components.items():
        print("", "=" * 80, *names, "=" * 80, "", text, sep="\n")


if __name__ == "__main__":
    main()
