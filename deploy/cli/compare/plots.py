"""The plots. Only this module needs matplotlib."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator

from . import Record
from .methods import WIRE_BYTES, Method
from .table import (
    bound_rate,
    describe_bytes,
    describe_links,
    describe_sharing,
    describe_training,
    has_held_out,
    is_uneven,
    lacks_spares,
    name_of,
)

# From Okabe and Ito's palette, which the colour-blind can tell apart.
COLOURS = {"nccl": "#009e73", "mpi": "#e69f00", "gloo": "#cc79a7", "gradsum": "#0072b2"}
WITHOUT_SPARES = "#56b4e9"
OUR_COLOURS = {"cpu": (COLOURS["gradsum"], WITHOUT_SPARES), "nccl": ("#d55e00", "#e69f00")}
MARKERS = {"nccl": "D", "mpi": "s", "gloo": "^", "gradsum": "o"}
WIRE_MARKERS = dict(zip(WIRE_BYTES, "osD^vX", strict=True))
LOCAL_COLOUR, ASYNCHRONOUS_COLOUR = "#444444", "#882255"
INK, FAINT = "#222222", "#666666"
WIRE_TITLES = {wire: wire for wire in WIRE_BYTES} | {"exact": "fp32, exact"}


def colour_of(results: Record, run: Record) -> str:
    if run["comm"] != "gradsum":
        return COLOURS[run["comm"]]
    if Method.of(run).steps_alone:
        return LOCAL_COLOUR if Method.of(run).sync_every else ASYNCHRONOUS_COLOUR
    return OUR_COLOURS[Method.of(run).worker_share][lacks_spares(results, run)]


def by_wire(runs: list[Record]) -> dict[str, list[Record]]:
    groups = {wire: [run for run in runs if run["wire"] == wire] for wire in WIRE_BYTES}
    return {wire: group for wire, group in groups.items() if group}


def new_figure(results: Record, title: str, width: float, height: float, what: str = "") -> Figure:
    """The heading takes the top 0.85 inches."""
    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    figure.set_layout_engine("constrained", rect=(0, 0, 1, 1 - 0.85 / height))
    where = "; ".join(filter(None, [describe_links(results), describe_sharing(results)]))
    details = f"{what or describe_training(results)}\n{where[0].upper()}{where[1:]}"
    figure.text(0.012, 1 - 0.1 / height, title, va="top", size=12, weight="bold", color=INK)
    figure.text(0.012, 1 - 0.38 / height, details, va="top", size=9, color=FAINT, linespacing=1.4)
    return figure


def tidy(axes: Axes, grid_along: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#bbbbbb")
    axes.tick_params(color="#bbbbbb", labelsize=9, labelcolor=INK)
    (axes.xaxis if grid_along == "x" else axes.yaxis).grid(color="#eaeaea")
    axes.set_axisbelow(True)


def best_rate(run: Record) -> float:
    """What the bound allows, or 0 if it is unknown."""
    return run["sequences_per_s"] * run["step_s"] / run["bound_s"] if run["bound_s"] else 0


def draw_bar(axes: Axes, results: Record, run: Record, place: float) -> None:
    rate = run["sequences_per_s"]
    most = best_rate(run)
    widest = max(max(each["sequences_per_s"], best_rate(each)) for each in results["runs"])
    axes.barh(place, rate, height=0.72, color=colour_of(results, run))
    if most:
        axes.barh(place, most, height=0.72, color="#e2e2e2", zorder=0.9)
        axes.plot([most, most], [place - 0.36, place + 0.36], color=INK, solid_capstyle="butt")
    text = f"{rate:,.1f}" if rate < 1000 else f"{rate:,.0f}"
    label = axes.annotate(text, (rate, place), (4, -1), textcoords="offset points", va="center")
    label.set(size=9, color=INK, weight="bold")
    if rate > widest / 9:
        label.set(x=-4, ha="right", color="white")


def throughput(results: Record) -> Figure:
    """A bar for each method on the whole cluster, in groups by wire format."""
    cluster = results["cluster"]
    whole = [run for run in results["runs"] if run["workers"] == cluster["workers"]]
    groups = {
        WIRE_TITLES[wire] + ", uneven" * uneven: runs
        for uneven in (False, True)
        for wire, runs in by_wire([run for run in whole if is_uneven(run) == uneven]).items()
    }
    title = f"Throughput on {cluster['workers']} workers and {cluster['servers']} spare machines"
    lines = sum(len(runs) + 1 for runs in groups.values())
    figure = new_figure(results, title, 7.2, 1.5 + 0.27 * lines)
    axes = figure.subplots()
    labels: list[str] = []
    for heading, runs in groups.items():
        labels.append(heading)
        for run in runs:
            draw_bar(axes, results, run, len(labels))
            labels.append(name_of(results, run))
    tidy(axes, "x")
    axes.set_yticks(range(len(labels)), labels)
    axes.tick_params(axis="y", length=0)
    for label in axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text() in groups else "normal")
    axes.set_ylim(len(labels) - 0.4, -0.5)
    marks = "; the black marks are the bounds" if any(map(best_rate, whole)) else ""
    axes.set_xlabel(f"Sequences a second{marks}", size=9)
    return figure


def draw_curves(axes: Axes, results: Record, runs: list[Record]) -> None:
    for name in dict.fromkeys(name_of(results, run) for run in runs):
        curve = sorted((r for r in runs if name_of(results, r) == name), key=lambda r: r["workers"])
        first, workers = curve[0], [run["workers"] for run in curve]
        efficiency = [run["efficiency"] for run in curve]
        style = MARKERS[first["comm"]] + "-"
        axes.plot(workers, efficiency, style, color=colour_of(results, first), label=name, ms=5)
        if first["bound_s"] and not Method.of(first).steps_alone:
            best = [run["efficiency"] * run["step_s"] / run["bound_s"] for run in curve]
            label = "Bound with spares" if first["spares"] else "Bound of a ring"
            dashes = "_--" if first["spares"] else "_:"
            axes.plot(workers, best, dashes, color=INK, linewidth=1, label=label, zorder=1.5)


def scaling(results: Record) -> Figure:
    """A panel for each wire format, with efficiency against the number of workers."""
    groups = by_wire([run for run in results["runs"] if not is_uneven(run)])
    title = "Scaling efficiency: throughput for each process, against one process alone"
    figure = new_figure(results, title, max(7.2, 2.9 * len(groups)), 4.5)
    panels = figure.subplots(1, len(groups), sharex=True, squeeze=False)[0]
    sizes = sorted({run["workers"] for run in results["runs"]})
    legend: dict[str, Line2D] = {}
    for axes, (wire, runs) in zip(panels, groups.items(), strict=True):
        draw_curves(axes, results, runs)
        tidy(axes, "y")
        axes.set_title(WIRE_TITLES[wire], size=10, weight="bold", loc="left")
        axes.set_xlabel("Worker machines", size=9)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.03)
        axes.locator_params(axis="y", nbins=6, steps=[1, 2, 5, 10])
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        legend |= {str(line.get_label()): line for line in axes.get_lines()}
    first = panels[0]
    first.set_xscale("log")
    first.set_xticks(sizes, map(str, sizes))
    first.xaxis.set_minor_locator(NullLocator())
    first.set_xlim(sizes[0] / 1.1, sizes[-1] * 1.1)
    names = sorted(legend, key=lambda name: name.startswith("Bound"))
    # Older releases of matplotlib make no room for a figure's legend.
    figure.set_layout_engine("constrained", rect=(0, 0.11, 1, 0.70))
    lines = [legend[name] for name in names]
    figure.legend(lines, names, loc="lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def allreduce(results: Record) -> Figure:
    """A curve for each method, with its rate against the tensor's size."""
    cluster, benches = results["cluster"], results["benches"]
    title = f"Allreduce on {cluster['workers']} workers and {cluster['servers']} spare machines"
    what = (
        "A sum of f32 in "
        + ("GPU" if results["training"]["device"] == "cuda" else "host")
        + " memory"
    )
    figure = new_figure(results, title, 7.2, 4.5, what)
    axes = figure.subplots()
    sizes = [size["bytes"] for size in benches[0]["sizes"]]
    for run in benches:
        rates = [size["bytes"] / size["median_s"] / 1e9 for size in run["sizes"]]
        style, colour = MARKERS[run["comm"]] + "-", colour_of(results, run)
        axes.plot(sizes, rates, style, color=colour, label=name_of(results, run), ms=5)
    for servers in sorted({run["servers"] for run in benches}):
        label, dashes = ("Bound with spares", "--") if servers else ("Bound of a ring", ":")
        axes.axhline(bound_rate(results, servers) / 1e9, color=INK, ls=dashes, lw=1, label=label)
    tidy(axes, "y")
    axes.set_xscale("log")
    axes.set_xticks(sizes, map(describe_bytes, sizes))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_ylim(0, axes.get_ylim()[1] * 1.03)
    axes.set_ylabel("GB/s of the tensor", size=9)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, frameon=False, fontsize=9)
    return figure


def loss(results: Record) -> Figure:
    """A curve for each method on the whole cluster, with its held-out loss against time."""
    cluster = results["cluster"]
    runs = [r for r in results["runs"] if r["workers"] == cluster["workers"] and not is_uneven(r)]
    title = f"Held-out loss on {cluster['workers']} workers and {cluster['servers']} spare machines"
    figure = new_figure(results, title, 8.4, max(4.5, 1.8 + 0.22 * len(runs)))
    axes = figure.subplots()
    modes = [(method.sync_every, method.max_staleness) for method in map(Method.of, runs)]
    for run, mode in zip(runs, modes, strict=True):
        seconds, losses = ([point[key] for point in run["held_out"]] for key in ("s", "mlm_loss"))
        dashes = ["-", "--", ":", "-."][sorted(set(modes)).index(mode) % 4]
        style, label = WIRE_MARKERS[run["wire"]] + dashes, f"{name_of(results, run)}, {run['wire']}"
        axes.plot(seconds, losses, style, color=colour_of(results, run), label=label, ms=4, lw=1.2)
    last = results["one_process"]["held_out"][-1]["mlm_loss"]
    axes.axhline(last, color=FAINT, lw=0.8, label="One process, at its end", zorder=1.5)
    tidy(axes, "y")
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(lambda seconds, _: f"{seconds:g}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("Seconds of training, without those of measuring", size=9)
    axes.set_ylabel("Masked-LM loss", size=9)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    return figure


def draw(results: Record, folder: Path) -> list[str]:
    """Returns the files' names."""
    plots = {"throughput.png": throughput, "scaling.png": scaling} if results["runs"] else {}
    plots |= {"allreduce.png": allreduce} if results.get("benches") else {}
    plots |= {"loss.png": loss} if results["runs"] and has_held_out(results) else {}
    for name, plot in plots.items():
        plot(results).savefig(folder / name)
    return list(plots)
