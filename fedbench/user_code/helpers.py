"""The user's own modules that a method imports. They are part of its code, so work is kept under their hashes too."""

import ast
import hashlib
import importlib
import importlib.util
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple, cast

from fedbench.utils.progress import log

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_STARTED = time.time()
# Each helper's hash and those of all that it imports, as this process last saw them.
_seen: dict[str, dict[str, str]] = {}


class Helper(NamedTuple):
    spec: ModuleSpec
    sha256: str
    imports: tuple[str, ...]


def imports_in(source: bytes, package: str = "") -> Iterator[str]:
    """Yield every name that may be a module that `source` imports, at any depth, each after its parent packages."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        # A compiled extension, or a fault that importing it will report.
        return
    for written in (name for node in nodes for name in _names_in(node)):
        with suppress(ImportError):
            yield from with_parents(importlib.util.resolve_name(written, package))


def with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def find(names: Iterable[str], own_packages: Collection[str] = ()) -> dict[str, Helper]:
    """The helpers among `names` and their imports, each after those that it imports. Nothing is executed.

    Python's own modules, fedbench and installed libraries are none, except for `own_packages`.
    """
    found: dict[str, Helper] = {}
    visited = set()

    def visit(name: str) -> None:
        top = name.partition(".")[0]
        if name in visited or top in sys.stdlib_module_names or top in ("fedbench", "__main__"):
            return
        visited.add(name)
        spec = _spec_of(name)
        if spec is None or not spec.origin or not (path := Path(spec.origin)).is_file():
            return
        if top in own_packages or _LIBRARY_FOLDERS.isdisjoint(path.parts):
            source = path.read_bytes()
            package = name if spec.submodule_search_locations is not None else name.rpartition(".")[0]
            imports = tuple(imports_in(source, package))
            for imported in imports:
                visit(imported)
            found[name] = Helper(spec, hashlib.sha256(source).hexdigest(), imports)

    for name in names:
        visit(name)
    return found


def refresh(helpers: Mapping[str, Helper]) -> bool:
    """Reload what was edited since Python imported it, and say whether anything was.

    Otherwise, old code would fill the cache under the new key.
    """
    stale = []
    for name, helper in helpers.items():
        if name in _seen:
            hashes = _hashes_below(name, helpers)
            changed = any(hashes.get(below, earlier) != earlier for below, earlier in _seen[name].items())
        else:
            changed = name in sys.modules and _newer_than_import(helper.spec)
        if changed or any(imported in stale for imported in helper.imports):
            stale.append(name)
    if stale:
        from joblib.externals.loky import get_reusable_executor

        # Workers outlast a run, with the modules that they imported.
        get_reusable_executor().shutdown()
    for name in stale:
        # Bytecode passes for current after an edit that keeps the size and the second.
        if cached := helpers[name].spec.cached:
            with suppress(OSError):
                Path(cached).unlink()
        if name in sys.modules:
            log.info("Reloading %s: it, or a module that it imports, was edited.", name)
            # Not `importlib.reload`, which fails once the module's folder has left sys.path.
            cast(Loader, helpers[name].spec.loader).exec_module(sys.modules[name])
    _seen.update({name: _seen.get(name, {}) | _hashes_below(name, helpers) for name in helpers})
    return bool(stale)


def _names_in(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names, level):
            parent = "." * level + (f"{module}." if module else "")
            return [parent + alias.name for alias in names]
        case ast.Call(ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"), [first, *_]):
            return [first.value] if isinstance(first, ast.Constant) and isinstance(first.value, str) else []
    return []


def _spec_of(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, child = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name) if name else None
    # `find_spec` would import the parent.
    above = _spec_of(parent)
    folders = list(above.submodule_search_locations or ()) if above else []
    return PathFinder.find_spec(child, folders) if folders else None


def _hashes_below(name: str, helpers: Mapping[str, Helper]) -> dict[str, str]:
    hashes, waiting = {}, [name]
    while waiting:
        if (name := waiting.pop()) in helpers and name not in hashes:
            hashes[name] = helpers[name].sha256
            waiting += helpers[name].imports
    return hashes


def _newer_than_import(spec: ModuleSpec) -> bool:
    """Python does not record when it imported a module, but it wrote or checked the bytecode then."""
    cached = Path(spec.cached or "")
    return Path(spec.origin or "").stat().st_mtime > (cached.stat().st_mtime if cached.is_file() else _STARTED)
