"""The source files that a plug-in's digest covers."""

import ast
import linecache
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path


def read_source(filename: str) -> str:
    """Returns the file's source, or an empty string for code from the interactive interpreter."""
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename))


def read_imported_sources(filenames: Sequence[str]) -> list[str]:
    """Returns the sorted sources of the user's files that `filenames` import transitively."""
    library_directories = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    roots = {Path(filename).resolve() for filename in filenames}
    pending_paths, visited_paths = list(roots), set(roots)
    while pending_paths:
        path = pending_paths.pop()
        if not any(map(path.is_relative_to, library_directories)):
            new_paths = set(_iterate_imported_files(path)) - visited_paths
            pending_paths += new_paths
            visited_paths |= new_paths
    return sorted(read_source(str(path)) for path in visited_paths - roots)


def iterate_docstrings(source: str) -> Iterator[tuple[str, str]]:
    """Yields each docstring as compiled and as written; Python 3.13 removes its indentation."""
    for node in _iterate_syntax_nodes(source):
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            continue
        if docstring := ast.get_docstring(node, clean=False):
            yield compile(repr(docstring), "", "exec").co_consts[0], docstring


def _iterate_imported_files(path: Path) -> Iterator[Path]:
    """Resolves imports in the directory of `path`, and in its top-level package's parent."""
    package_root = next(parent for parent in path.parents if not (parent / "__init__.py").exists())
    for node in _iterate_syntax_nodes(read_source(str(path))):
        directories = [path.parent, package_root]
        if isinstance(node, ast.Import):
            module_names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module_names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
            if node.level:
                directories = list(path.parents[node.level - 1 : node.level])
        else:
            continue
        for module_name in module_names:
            if module_name.partition(".")[0] != "adageo_jax":
                for directory in directories:
                    yield from _iterate_module_files(directory, module_name)


def _iterate_module_files(directory: Path, module_name: str) -> Iterator[Path]:
    """Yields the files of a module and of its parent packages, since importing `a.b` runs `a`."""
    for name in module_name.split("."):
        candidates = directory / f"{name}.py", directory / name / "__init__.py"
        yield from filter(Path.is_file, candidates)
        directory /= name


def _iterate_syntax_nodes(source: str) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(source))
    except SyntaxError:  # a notebook cell may contain IPython syntax
        return iter(())
