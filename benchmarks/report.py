"""Writes results into the tables of docs/benchmarks.md, and draws its chart."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
HEADER = "| Job | averager | Against | Its cost | Ratio | Target |\n|---|---|---|---|---|---|\n"
TABLE = re.compile(re.escape(HEADER) + r"((?:\|.*\n)*)")
# The rows of the first table: each job, with a prefix of its baseline's name.
SUMMARY_ROWS = [
    ("headline", "tuned loop"),
    ("headline", "floor"),
    ("headline", "mergekit"),
    ("in one process, bfloat16 safetensors", ""),
    ("in one process, float16 torch", ""),
    ("20 windows of 9, local", ""),
    ("20 windows of 9, server at 250 MB/s", "separate jobs"),
    ("remote, HTTP, 50 ms a request", ""),
    ("remote, S3", ""),
    ("DeepSpeed ZeRO-3, 2 ranks", ""),
    ("5 adapters of a 7B model, new factors, command", ""),
    ("31 GB, cold cache", ""),
    ("planning, command", ""),
    ("diff of two bfloat16 files, function", ""),
    ("RunningAverage on the model's CPU, ResNet-50, float32", ""),
    ("RunningAverage on the model's CPU, Llama, bfloat16", ""),
]


def split_cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def publish_results(results):
    """Replace the rows of the jobs in `results`. Other jobs keep their rows."""
    text = PAGE.read_text()
    new_jobs = {result.row for result in results}
    lines = [
        line for line in "".join(TABLE.findall(text)).splitlines() if split_cells(line)[0] not in new_jobs
    ]
    lines += map(str, results)
    rows = {(split_cells(line)[0], split_cells(line)[2]): line for line in lines}
    summary = [
        key for job, baseline in SUMMARY_ROWS for key in rows if key[0] == job and key[1].startswith(baseline)
    ]
    tables = iter([summary, [key for key in rows if key not in summary]])
    PAGE.write_text(TABLE.sub(lambda _: HEADER + "".join(f"{rows[key]}\n" for key in next(tables)), text))
    draw_chart(
        {
            job: float(split_cells(line)[4])
            for (job, baseline), line in rows.items()
            if baseline == "tuned loop"
        }
    )


def draw_chart(ratios):
    jobs = sorted((job for job in ratios if not job.endswith("without fast")), key=ratios.get)
    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "averager"}
    figure = Figure(figsize=(8, 0.8 + 0.26 * len(jobs)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(jobs, [ratios[job] for job in jobs]), fmt="%.1f", padding=3)
    axes.axvline(3, color="0.3", linestyle=":", label="target")
    axes.set(xlabel="times faster than a tuned torch loop")
    axes.margins(x=0.08, y=0.01)
    axes.legend(loc="lower right")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
