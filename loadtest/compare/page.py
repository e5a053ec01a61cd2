"""A comparison as one HTML page that needs no script and no other file."""

from collections.abc import Callable, Iterable
from html import escape

from bucketwheel.clients.text import counted, duration, printable, rate, size
from bucketwheel.loadtest.compare import charts
from bucketwheel.loadtest.compare.report import COLUMNS, LEGEND, Report
from bucketwheel.loadtest.compare.results import Trial

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2128; background: white;
  max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin-bottom: 0 }
h2 { font-size: 1.2rem; margin: 2rem 0 .3rem }
p { margin: .4rem 0 }
.aside { color: #57606a; font-size: .9rem }
.verdict { background: #eef6fb; border-left: 4px solid #0072b2; padding: .8rem 1.2rem;
  margin: 1.5rem 0 }
.verdict h2 { margin-top: 0 }
.wide { overflow-x: auto }
.wide svg { min-width: 42rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .4rem .6rem; text-align: right; white-space: nowrap;
  border-bottom: 1px solid #d8dee4 }
th:first-child, td:first-child { text-align: left }
.chosen { font-weight: 600; background: #eef6fb }
.failed { color: #b42318 }
.grid { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr));
  gap: 1rem 2rem }
figure { margin: 0 }
figcaption { font-weight: 600 }
svg { width: 100%; height: auto }
"""
BARS: dict[str, tuple[Callable[[Trial], float | None], Callable[[float], str]]] = {
    "Replies a second (more is better)": (lambda trial: trial.replies_per_second, rate),
    "p99 latency": (lambda trial: trial.p99, duration),
    "Server CPU for each reply": (lambda trial: trial.cpu_per_reply, duration),
    "Peak memory": (lambda trial: trial.peak_memory, size),
}


def render(report: Report) -> str:
    recommendation, title = report.recommendation, f"Paradigms compared for {_text(report.app)}"
    method = (
        f"{counted(report.devices, 'device')}; {report.load}; {counted(report.rounds, 'round')} of "
        f"{report.seconds:g} s for each paradigm. {report.machine}."
    )
    bars = "".join(
        f"<figure><figcaption>{caption}</figcaption>{charts.bars(report.contenders, *how)}</figure>"
        for caption, how in BARS.items()
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{STYLE}</style>
<h1>{title}</h1>
<p class="aside">{_text(method)}</p>
<section class="verdict">
<h2>{_text(recommendation.headline)}</h2>
{_each("p", [recommendation.reason, *recommendation.notes])}
</section>
<div class="wide">{_table(report)}</div>
<p class="aside">{LEGEND}</p>
{_curves(report)}
<h2>The rounds</h2>
<p class="aside">A bar is the median, and each dot is one round.</p>
<div class="grid">{bars}</div>
</html>
"""


def _table(report: Report) -> str:
    rows = []
    for contender, cells in zip(report.contenders, report.rows(), strict=True):
        is_chosen = contender.flags == report.recommendation.flags
        kind = "failed" if contender.failure else "chosen" if is_chosen else ""
        rows.append(f'<tr class="{kind}">{_each("td", cells)}</tr>')
    return f"<table><tr>{_each('th', COLUMNS)}</tr>{''.join(rows)}</table>"


def _curves(report: Report) -> str:
    heading = "<h2>Latency against offered load</h2>"
    if not any(trial.offered and trial.p50 for each in report.contenders for trial in each.curve):
        return f"{heading}<p>There were no replies to plot.</p>"
    return f"""{heading}
<p class="aside">Find your own load along the bottom: lower is better. At a hollow point the load
generator was the bottleneck.</p>
<div class="wide">{charts.curves(report.contenders)}</div>"""


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{_text(text)}</{tag}>" for text in texts)


def _text(text: str) -> str:
    return escape(printable(text))
