"""Writes a self-contained HTML report on runs, streams and live buffers."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegabuffer.files import write_text
from omegabuffer.report.page import Section, render_page
from omegabuffer.report.runs import build_run_sections
from omegabuffer.report.weights import Inspectable, build_live_section
from omegabuffer.runs.directory import EPISODES_FILE, SCORES_FILE
from omegabuffer.runs.reader import RunResult, find_run_directories, read_run_directory

Source = str | os.PathLike | Inspectable | Section

_logger = logging.getLogger(__name__)


def write_report(
    sources: Source | Iterable[Source] | Mapping[str, Inspectable],
    out: str | os.PathLike = "report.html",
    *,
    title: str = "omegabuffer report",
    log: Iterable[Mapping[str, Any]] = (),
) -> Path:
    """Writes an HTML page with no scripts or external resources, and returns its path.

    Args:
        sources: One or more of: a live object with `diagnostics()` and `resemblance()`, such as a buffer;
            an output directory of `train` or `stream`, or any ancestor of one; a `table_section`.
            A mapping assigns names to live objects.
        out: The .html file. An existing file is replaced.
        title: The page's heading.
        log: The history of a single live object, which stores only its current state: rows with `step` and
            any of `effective_rows`, `drift_evidence` and `return`.

    Raises:
        ValueError: If a source is missing, empty or corrupt. A corrupt run in a directory that also contains
            valid runs is skipped instead, and listed on the page and in a logged warning.

    Example:
        >>> import tempfile
        >>> import numpy as np
        >>> from omegabuffer.arrays import TimeWeights
        >>> t = np.arange(400) // 100
        >>> fit = TimeWeights(np.random.default_rng(0).normal(3 * (t % 2)), t)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     write_report(fit, f"{directory}/weights.html").name
        'weights.html'
    """
    named_sources, out, log = _normalize_sources(sources), Path(out), list(log)
    directories = [Path(source) for _, source in named_sources if isinstance(source, str | os.PathLike)]
    validate_output(out, directories)
    if log and sum(isinstance(source, Inspectable) for _, source in named_sources) != 1:
        raise ValueError("log requires exactly one live object in sources")
    runs, skip_warnings = _read_runs(directories)
    sections = list(build_run_sections(runs))
    for name, source in named_sources:
        if isinstance(source, Inspectable):
            sections.append(build_live_section(name, source, log))
        elif isinstance(source, Section):
            sections.append(source)
    for warning in skip_warnings:
        _logger.warning(warning)

    write_text(out, render_page(title, sections, skip_warnings))
    return out


def validate_output(out: Path, inputs: Iterable[Path]) -> None:
    """Raises ValueError if one of `inputs` is missing, or if `out` is an input or not a valid HTML path."""
    for path in inputs:
        if not path.exists():
            raise ValueError(f"the input path {path} does not exist")
        if out.is_file() and out.samefile(path):
            raise ValueError(f"{out} is an input; choose another output path for the report")
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise ValueError(f"the report must be a file whose name ends in .html, not {out}")
    if not out.parent.is_dir():
        raise ValueError(f"the output directory {out.parent} for {out.name} does not exist")


def _normalize_sources(sources: Any) -> list[tuple[str, Source]]:
    """Returns `sources` as a non-empty list of (name, source) pairs."""
    # A replay buffer is iterable, but iterating over it would sample batches.
    if isinstance(sources, Source) or hasattr(sources, "sample") or not isinstance(sources, Iterable):
        sources = [sources]
    pairs = (
        sources.items()
        if isinstance(sources, Mapping)
        else ((type(source).__name__, source) for source in sources)
    )
    named_sources = []
    for name, source in pairs:
        if not isinstance(source, Source):
            raise TypeError(
                "sources must be directories, or objects with diagnostics() and resemblance(), "
                f"not {type(source).__name__}"
            )
        named_sources.append((str(name), source))
    if not named_sources:
        raise ValueError("there is nothing to report: sources is empty")
    return named_sources


def _read_runs(roots: Sequence[Path]) -> tuple[list[RunResult], list[str]]:
    """Returns the runs under `roots`, without duplicates, and a warning for each run that was skipped."""
    runs: dict[Path, list[RunResult]] = {}
    errors: dict[Path, ValueError] = {}
    for root in roots:
        if not root.is_dir():
            raise ValueError(
                f"{root} is not a directory; for a table, use omegabuffer.supervised.report_tables"
            )
        directories = {directory.resolve(): directory for directory in find_run_directories(root)}
        if not directories:
            raise ValueError(
                f"{root} contains no run: no {EPISODES_FILE} or {SCORES_FILE} in it or its subdirectories"
            )
        for resolved_path, directory in directories.items():
            try:
                runs[resolved_path] = runs.get(resolved_path) or read_run_directory(directory)
            except ValueError as error:
                errors[resolved_path] = error
        if directories.keys() <= errors.keys():
            raise errors[next(iter(directories))]
    skip_warnings = [f"Skipped a run: {error}" for error in errors.values()]
    return [run for directory_runs in runs.values() for run in directory_runs], skip_warnings
