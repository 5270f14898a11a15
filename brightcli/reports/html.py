"""Writes a batch as one self-contained HTML page."""

import base64
import html
from collections.abc import Iterable, Sequence
from pathlib import Path

from brightcli.reports.batch_table import BatchEntry
from brightcli.reports.text import Summary, escape_control_characters

# Limits the size of the page, so that a browser can open it however long the batch is.
MAX_THUMBNAIL_ITEM_COUNT = 500

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark;
  --muted: #6b7280; --line: #8884; --failure: #d1242f; --success: #1a7f37; }
@media (prefers-color-scheme: dark) { :root { --muted: #9ca3af; --failure: #ff7b72; --success: #56d364; } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; margin: 0 0 .5rem; }
h2 { font-size: 1.05rem; margin: 0; }
p, dl { margin: .3rem 0; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1rem; font-size: .9rem; }
dt, figcaption, .note { color: var(--muted); }
dd, figure { margin: 0; }
header { margin-bottom: 1.5rem; }
article { display: flex; flex-wrap: wrap; gap: .5rem 1.5rem; padding: 1rem 0;
  border-top: 1px solid var(--line); content-visibility: auto; contain-intrinsic-size: auto 14rem; }
.summary { flex: 1 1 20rem; min-width: 0; overflow-wrap: anywhere; }
.thumbnails { display: flex; flex-wrap: wrap; gap: .5rem; }
img { display: block; width: 256px; max-height: 256px; object-fit: contain; background: var(--line); }
figcaption { font-size: .8rem; text-align: center; }
.badge { font-size: .75rem; padding: 0 .5rem; border: 1px solid; border-radius: 1rem; color: var(--muted);
  vertical-align: .1em; white-space: nowrap; }
.badge.failed, .badge.rejected { color: var(--failure); }
.badge.passed { color: var(--success); }
</style>
"""


def write_batch_page(path: Path, totals: Summary, entries: Iterable[BatchEntry]) -> None:
    """Write a header with `totals`, then `entries` in their order. All text is escaped."""
    title = _escape_text(totals.headline)
    with path.open("w", encoding="utf-8") as page:
        page.write(f"{_HEAD}<title>{title}</title>\n<header><h1>{title}</h1>{_render_rows(totals.rows)}")
        page.write(_render_notes(["Most changed first."]) + "</header>\n")
        thumbnail_item_count = 0
        for entry in entries:
            thumbnail_item_count += bool(entry.thumbnails)
            if entry.thumbnails and thumbnail_item_count == MAX_THUMBNAIL_ITEM_COUNT + 1:
                note = f"Only the first {MAX_THUMBNAIL_ITEM_COUNT} items have thumbnails."
                page.write(_render_notes([note]) + "\n")
            thumbnails = entry.thumbnails if thumbnail_item_count <= MAX_THUMBNAIL_ITEM_COUNT else []
            page.write(_render_entry(entry, thumbnails))
        page.write("</html>\n")


def has_passed_badge(path: Path) -> bool:
    """Return whether `path` is a page of `write_batch_page` with an item that passed its gate."""
    with path.open(encoding="utf-8") as page:
        return any(line.startswith("<article>") and _render_badge("passed") in line for line in page)


def _render_badge(label: str) -> str:
    return f' <span class="badge {label}">{label}</span>'


def _render_entry(entry: BatchEntry, thumbnails: Sequence[tuple[str, bytes]]) -> str:
    badges = [] if entry.status == "done" else [entry.status]
    if entry.passed is not None:
        badges.append("passed" if entry.passed else "rejected")
    figures = "".join(_render_thumbnail(caption, png) for caption, png in thumbnails)
    return "".join(
        [
            f'<article><div class="summary"><h2>{_escape_text(entry.name)}',
            *map(_render_badge, badges),
            f"</h2><p>{_escape_text(entry.summary.headline)}</p>",
            _render_rows([*entry.summary.rows, *entry.manifest_cells.items()]),
            _render_notes(entry.notes),
            f'</div><div class="thumbnails">{figures}</div></article>\n',
        ]
    )


def _render_thumbnail(caption: str, png: bytes) -> str:
    text, source = _escape_text(caption), f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<figure><img alt="{text}" src="{source}"><figcaption>{text}</figcaption></figure>'


def _render_rows(rows: Iterable[tuple[str, str]]) -> str:
    items = (f"<dt>{_escape_text(label)}</dt><dd>{_escape_text(value)}</dd>" for label, value in rows)
    return f"<dl>{''.join(items)}</dl>"


def _render_notes(notes: Iterable[str]) -> str:
    return "".join(f'<p class="note">{_escape_text(note)}</p>' for note in notes)


def _escape_text(text: str) -> str:
    return html.escape(escape_control_characters(text))
