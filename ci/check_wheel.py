"""Checks that a wheel loads on any manylinux2014 system, and clashes with no library of Salt's.

Usage: python ci/check_wheel.py WHEEL
"""

from __future__ import annotations

import io
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile

MIN_GLIBC = "2.17"
MACHINES = {"x86_64": "EM_X86_64", "aarch64": "EM_AARCH64"}
#: The only shared libraries that the module may need: glibc's. All others are linked statically.
GLIBC_LIBRARIES = re.compile(r"(lib(c|dl|m|pthread|rt|util)|ld-linux-[\w-]+)\.so\.\d")
#: The only symbol that the module may export. Any other could override a symbol of the same name in
#: pyzmq, pygit2 or Python's OpenSSL.
INIT_SYMBOL = "PyInit__native"


def problems(wheel: Path) -> Iterator[str]:
    tag = re.search(rf"-abi3-.*manylinux2014_({'|'.join(MACHINES)})\b", wheel.name)
    if not tag:
        yield "its name lacks the tags abi3 and manylinux2014"
    with zipfile.ZipFile(wheel) as archive:
        modules = [name for name in archive.namelist() if re.search(r"\.so($|\.)", name)]
        if len(modules) != 1:
            yield f"it should hold one shared object, and holds {modules}"
            return
        module = ELFFile(io.BytesIO(archive.read(modules[0])))
    if tag and module["e_machine"] != MACHINES[tag[1]]:
        yield f"it is named for {tag[1]} and built for {module['e_machine']}"
    yield from library_problems(module)
    yield from symbol_problems(module)


def library_problems(module: ELFFile) -> Iterator[str]:
    for entry in module.get_section_by_name(".dynamic").iter_tags("DT_NEEDED"):
        if not GLIBC_LIBRARIES.fullmatch(entry.needed):
            yield f"it needs {entry.needed}, which is not part of glibc"
    needs = module.get_section_by_name(".gnu.version_r")
    versions = {
        version.name for _, names in (needs.iter_versions() if needs else ()) for version in names
    }
    if too_new := sorted(filter(is_too_new, versions)):
        yield f"it needs versions that glibc {MIN_GLIBC} lacks: {', '.join(too_new)}"


def is_too_new(version: str) -> bool:
    number = re.fullmatch(r"GLIBC_([\d.]+)", version)
    return not number or numbers(number[1]) > numbers(MIN_GLIBC)


def numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def symbol_problems(module: ELFFile) -> Iterator[str]:
    versions = module.get_section_by_name(".gnu.version")
    exported, unresolved = [], []
    for index, symbol in enumerate(module.get_section_by_name(".dynsym").iter_symbols()):
        binding = symbol["st_info"]["bind"]
        if binding == "STB_LOCAL":
            continue
        if symbol["st_shndx"] != "SHN_UNDEF":
            exported.append(symbol.name)
        elif binding != "STB_WEAK" and not symbol.name.startswith(("Py", "_Py")):
            # The linker accepts a symbol that no library defines, and gives it no version.
            is_versioned = versions and isinstance(versions.get_symbol(index)["ndx"], int)
            if not is_versioned:
                unresolved.append(symbol.name)
    if exported != [INIT_SYMBOL]:
        yield f"it should export {INIT_SYMBOL} alone, and exports {sorted(exported)}"
    if unresolved:
        yield f"it calls {sorted(unresolved)}, which neither glibc nor Python has"


if __name__ == "__main__":
    (path,) = map(Path, sys.argv[1:])
    if found := list(problems(path)):
        sys.exit("\n  ".join([f"{path.name} is not fit to ship:", *found]))
    print(f"{path.name} needs only glibc {MIN_GLIBC}, and exports only {INIT_SYMBOL}")
