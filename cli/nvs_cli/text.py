"""This module formats text for a terminal or a shell. File names can hold anything, and must stay text in both."""

import os
import shlex
import subprocess
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer

from nvs.progress import duration

if TYPE_CHECKING:
    from nvs.training.loop import LoopResult
    from nvs.training.photo_errors import PoorFit

_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def printable(text: str) -> str:
    """Escape every character that a terminal would act on, and every lone surrogate."""
    return "".join(ascii(character)[1:-1] if _is_active(character) else character for character in text)


def say(line: str, *, to_stderr: bool = False) -> None:
    """Print one line, neither wrapped nor styled, so that paths and commands can be copied from it."""
    typer.echo(printable(line), err=to_stderr)


def quoted(word: str) -> str:
    """Quote the word as one argument for this system's shell."""
    if os.name == "nt":
        return subprocess.list2cmdline([word])
    if printable(word) == word:
        return shlex.quote(word)
    spelt = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(spelt)}'"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: list[dict[str, str]]) -> list[str]:
    """Return aligned lines under the rows' keys. A column with nothing in it is left out."""
    columns = [[name, *(row[name] or "-" for row in rows)] for name in rows[0] if any(row[name] for row in rows)]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]


def _is_active(character: str) -> bool:
    return (
        unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
        or unicodedata.bidirectional(character) in _REORDERING
    )


def poor_fit_lines(poor_fits: Sequence["PoorFit"]) -> list[str]:
    if not poor_fits:
        return []
    options = " ".join(f"--exclude {quoted(fit.name)}" for fit in poor_fits)
    return [
        f"The model fits {counted(len(poor_fits), 'photo')} far worse than the rest, whose median is "
        f"{poor_fits[0].median_psnr:.1f} dB:",
        *(f"  {fit.name}  {fit.psnr:.1f} dB" for fit in poor_fits),
        "Such a photo's camera may be misplaced, or it may show something that the others do not. To train without it, "
        f"first repeat your `nvs process` command with: {options} --force",
    ]


def holes_lines(share: float | None) -> list[str]:
    if share is None or share < 1e-4:
        return []
    return [
        f"Holes, which no photo covers, make up {share:.2%} of the pictures. `nvs render --channel alpha` shows them."
    ]


def training_facts(result: "LoopResult") -> str:
    facts = [f"{counted(result.steps, 'step')} in {duration(result.seconds)}" if result.steps else "no steps"]
    facts += [f"{count:,} {what.removesuffix('s') if count == 1 else what}" for what, count in result.counts.items()]
    if result.training_psnr is not None:
        facts.append(f"{result.training_psnr:.1f} dB on the training photos")
    return ", ".join(facts)
