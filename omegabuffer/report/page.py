"""The data model of a report, and its HTML rendering. Only this module escapes text."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

_STYLE = """
* { box-sizing: border-box }
body { max-width: 66rem; margin: 0 auto; padding: 1.5rem 1rem 3rem; background: #fff; color: #1f2328;
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0 0 .5rem; font-size: 1.6rem }
h2 { margin: 2rem 0 .2rem; padding-top: 1.2rem; border-top: 1px solid #d8dee4; font-size: 1.25rem }
h3 { margin: 0 0 .3rem; font-size: 1rem }
p { margin: .3rem 0 }
a { color: #0b62a4 }
nav, .legend { display: flex; flex-wrap: wrap; gap: .1rem 1rem }
.legend, .caption { font-size: .87rem }
.caption, .description { color: #57606a }
.note { padding: .4rem .7rem; border-left: 3px solid #d4a72c; background: #fff8e1 }
.panels { display: grid; grid-template-columns: 1fr 1fr; gap: 1.6rem 2.5rem; margin-top: 1.1rem }
article { min-width: 0 }
img { display: block; width: 100%; max-width: 34rem }
i { display: inline-block; width: 1em; height: .3em; margin-right: .4em; vertical-align: middle }
.rows { max-height: 32rem; overflow: auto; margin-bottom: .5rem }
table { width: 100%; border-collapse: collapse; font-size: .87rem; font-variant-numeric: tabular-nums }
th, td { padding: .25rem 0 .25rem .5rem; border-bottom: 1px solid #e6eaee; text-align: right }
th { position: sticky; top: 0; background: #fff; vertical-align: bottom; overflow-wrap: normal }
td { overflow-wrap: normal }
tr > :first-child { min-width: 6rem; padding-left: 0; text-align: left; overflow-wrap: anywhere }
@media (max-width: 46rem) { .panels { grid-template-columns: 1fr } .rows { max-height: none } }
@media print { article { break-inside: avoid } .rows { max-height: none } i { print-color-adjust: exact } }
"""


@dataclass(frozen=True)
class Panel:
    """A chart, table or list, with a title and a caption.

    Attributes:
        svg: The chart.
        legend: The colour of each series, by name.
        rows: The table, header first.
        items: The entries of a bulleted list.
    """

    title: str
    caption: str
    svg: bytes = b""
    legend: Mapping[str, str] = field(default_factory=dict)
    rows: Sequence[Sequence[str]] = ()
    items: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    """The panels of one task, table or buffer. `notes` are warnings about omitted content."""

    title: str
    description: str
    panels: Sequence[Panel]
    notes: Sequence[str] = ()


def render_page(title: str, sections: Sequence[Section], notes: Sequence[str]) -> str:
    """Returns the HTML document, which has no scripts and no external resources."""
    links = (f'<a href="#part-{index}">{escape(section.title)}</a>' for index, section in enumerate(sections))
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<title>{escape(title)}</title><link rel="icon" href="data:,"><style>{_STYLE}</style></head>',
            f"<body><h1>{escape(title)}</h1>",
            f"<nav>{''.join(links)}</nav>" if len(sections) > 1 else "",
            _render_notes(notes),
            *(_render_section(section, f"part-{index}") for index, section in enumerate(sections)),
            "</body></html>\n",
        ]
    )


def format_count(count: int, noun: str) -> str:
    """Formats `count` with the pluralised `noun`, such as "1 run" or "1,200 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _render_notes(notes: Sequence[str]) -> str:
    return "".join(f'<p class="note">{escape(note)}</p>' for note in notes)


def _render_section(section: Section, anchor: str) -> str:
    panels = "\n".join(map(_render_panel, section.panels))
    return (
        f'<section><h2 id="{anchor}">{escape(section.title)}</h2>'
        f'<p class="description">{escape(section.description)}</p>'
        f'{_render_notes(section.notes)}<div class="panels">\n{panels}\n</div></section>'
    )


def _render_panel(panel: Panel) -> str:
    body = ""
    if panel.svg:
        data_url = f"data:image/svg+xml;base64,{b64encode(panel.svg).decode()}"
        body += f'<img alt="Chart: {escape(panel.title)}" src="{data_url}">'
    if panel.legend:
        legend_entries = (
            f'<span><i style="background:{escape(color)}"></i>{escape(name)}</span>'
            for name, color in panel.legend.items()
        )
        body += f'<p class="legend">{"".join(legend_entries)}</p>'
    if panel.rows:
        rows = _render_row(panel.rows[0], "th") + "".join(_render_row(row, "td") for row in panel.rows[1:])
        body += f'<div class="rows"><table>{rows}</table></div>'
    if panel.items:
        body += f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in panel.items)}</ul>"
    caption = f'<p class="caption">{escape(panel.caption)}</p>'
    return f"<article><h3>{escape(panel.title)}</h3>{body}{caption}</article>"


def _render_row(cells: Sequence[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
