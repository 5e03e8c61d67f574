"""The results as Markdown that also reads well in a terminal."""

import itertools
import re
import textwrap
from collections.abc import Callable, Iterator

from . import Record
from .cluster import Shape
from .methods import WIRE_BYTES, Method, bound_seconds


def describe_rate(rate: float) -> str:
    return f"{rate / 1e9:g} Gbit/s" if rate >= 1e9 else f"{rate / 1e6:g} Mbit/s"


def describe_rates(rates: Record) -> str:
    """Such as "workers, 3 at 1 Gbit/s, 1 at 400 Mbit/s; spares, 2 at 1 Gbit/s"."""
    return "; ".join(
        title
        + "".join(
            f", {len(list(same))} at {describe_rate(rate)}"
            for rate, same in itertools.groupby(each)
        )
        for title, each in (("workers", rates["workers"]), ("spares", rates["servers"]))
        if each
    )


def describe_links(results: Record) -> str:
    cluster = results["cluster"]
    links = "emulated links" if cluster["emulated"] else "links"
    if rate := cluster["link_bits_per_s"]:
        return f"{links} of {describe_rate(rate)}"
    if rates := cluster.get("bits_per_s"):
        every = rates["workers"] + rates["servers"]
        return f"{links} of {describe_rate(min(every))} to {describe_rate(max(every))}"
    return "links of unknown rate"


def describe_fabric(fabric: Record) -> Iterator[str]:
    hosts = [host for host in fabric["hosts"] if host["transport"]]
    transports = " and ".join(sorted({host["transport"] for host in hosts}))
    rates = sorted(host["measured_bits_per_s"] for host in hosts)
    span = " to ".join(dict.fromkeys(map(describe_rate, (rates[0], rates[-1]))))
    yield f"gradsum uses {transports}, and measured the links at {span}."
    for host in fabric["hosts"]:
        if not host["transport"]:
            yield f"{host['host']} gets no share: its link is too slow, or is a worker's."
        elif host["host"] in fabric["slow"]:
            rate = describe_rate(host["measured_bits_per_s"])
            yield f"{host['host']} has a slow link, of {rate}."
    if any(host["gpus"] for host in hosts) and fabric["advised_worker_share"]:
        yield f"gradsum doctor advises GRADSUM_WORKER_SHARE={fabric['advised_worker_share']}."


def describe_bytes(size: int) -> str:
    power = max(power for power in range(4) if size % 1024**power == 0)
    return f"{size // 1024**power} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def name_of(results: Record, run: Record) -> str:
    return Method.of(run).name + ", no spares" * lacks_spares(results, run)


def lacks_spares(results: Record, run: Record) -> bool:
    return run["comm"] == "gradsum" and not run["spares"] and results["cluster"]["servers"] > 0


def is_uneven(run: Record) -> bool:
    """Whether it ran after some links had been slowed down."""
    return bool(run.get("uneven"))


def describe_training(results: Record) -> str:
    training = results["training"]
    return (
        f"BERT-{training['model']}, {training['parameters'] / 1e6:.1f} million parameters, "
        f"{training['global_batch']} sequences of up to {training['seq_len']} tokens a step"
    )


def describe_sharing(results: Record) -> str | None:
    hosts = results["cluster"]["hosts"]
    if len({host["boot_id"] for host in hosts}) > 1:
        return None
    return f"all machines share one computer's {hosts[0]['cores']} cores"


def against(results: Record, run: Record, wire_bytes: int) -> str:
    """The run's throughput over that of the fastest library on the same workers."""
    rivals = [
        other["step_s"]
        for other in results["runs"]
        if other["comm"] != "gradsum"
        and other["workers"] == run["workers"]
        and is_uneven(other) == is_uneven(run)
        and WIRE_BYTES[other["wire"]] == wire_bytes
    ]
    comparable = rivals and WIRE_BYTES[run["wire"]] <= wire_bytes
    return f"{min(rivals) / run['step_s']:.2f}x" if comparable else ""


def shape_of(run: Record) -> str:
    return str(Shape(run["workers"], run["servers"], run["procs"], is_uneven(run)))


def has_held_out(results: Record) -> bool:
    return bool(results["one_process"].get("held_out"))


def rows(results: Record) -> Iterator[list[str]]:
    columns: dict[str, Callable[[Record], str]] = {
        "Machines": shape_of,
        "Method": lambda run: Method.of(run).name,
        "Wire": lambda run: run["wire"],
        "Step": lambda run: f"{run['step_s']:.3f} s",
        "Sequences/s": lambda run: f"{run['sequences_per_s']:.1f}",
        "Of bound": lambda run: f"{run['bound_s'] / run['step_s']:.0%}" if run["bound_s"] else "",
        "Efficiency": lambda run: f"{run['efficiency']:.1%}",
        "vs fp32": lambda run: against(results, run, 4),
        "vs 16-bit": lambda run: against(results, run, 2),
        "Loss gap": lambda run: f"{run['loss_gap']:.0e}",
    }
    if has_held_out(results):
        columns["Held-out"] = lambda run: f"{run['held_out'][-1]['mlm_loss']:.3f}"
    yield list(columns)
    alone = {"Machines": "1", "Method": "one process", "Efficiency": "100.0%"}
    for title in columns.keys() & {"Step", "Sequences/s", "Held-out"}:
        alone[title] = columns[title](results["one_process"])
    yield [alone.get(title, "") for title in columns]
    for run in sorted(results["runs"], key=lambda run: (is_uneven(run), run["workers"])):
        yield [cell(run) for cell in columns.values()]


def bound_rate(results: Record, servers: int) -> float:
    """The bytes a second that the whole cluster's links could sum."""
    rates = results["cluster"]["bits_per_s"]
    return 1 / bound_seconds(rates["workers"], rates["servers"][:servers], 1)


def bench_rows(results: Record) -> Iterator[list[str]]:
    """Of the sizes, the largest and every second one below it."""
    benches = results["benches"]
    rivals = [run["largest_s"] for run in benches if run["comm"] != "gradsum"]
    sizes = [describe_bytes(size["bytes"]) for size in benches[0]["sizes"][::-2][::-1]]
    yield ["Machines", "Method", *sizes, "Of bound", "vs library"]
    for run in benches:
        rates = [size["bytes"] / size["median_s"] for size in run["sizes"][::-2][::-1]]
        yield [
            shape_of(run),
            Method.of(run).name,
            *(f"{rate / 1e9:.3g}" for rate in rates),
            f"{rates[-1] / bound_rate(results, run['servers']):.0%}",
            f"{min(rivals) / run['largest_s']:.2f}x" if rivals else "",
        ]


def render_benches(results: Record) -> list[str]:
    if not results.get("benches"):
        return []
    heading = (
        "An allreduce of f32, in GB/s of the tensor. The last two columns are for the largest."
    )
    return [heading, "", *aligned(list(bench_rows(results)), left=2), ""]


def aligned(table: list[list[str]], left: int) -> list[str]:
    """The first `left` columns are words, and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rule = ["-" * (width - 1) + "-:"[i >= left] for i, width in enumerate(widths)]
    return [
        "| "
        + " | ".join(f"{cell:{'<>'[i >= left]}{widths[i]}}" for i, cell in enumerate(row))
        + " |"
        for row in [table[0], rule, *table[1:]]
    ]


def hardware_notes(results: Record) -> Iterator[str]:
    runs = results.get("benches", []) + results["runs"]
    if any(Method.of(run).worker_share == "nccl" for run in runs):
        yield '"gradsum + NCCL" is gradsum with GRADSUM_WORKER_SHARE=nccl.'
    if fabric := results.get("fabric"):
        yield from describe_fabric(fabric)
        if fabric["gives_rates"]:
            yield "Without --rate, bounds are for the measured rates, or RDMA ports' nominal ones."
    for network in filter(None, (run.get("nccl_network") for run in runs)):
        direct = "with" if network["gpudirect"] else "without"
        yield f"NCCL uses its network {' and '.join(network['names'])}, {direct} GPUDirect RDMA."
    warned: dict[str, str] = {}
    for run in runs:
        for warning in run.get("warnings", []):
            note = f"A warning, first in {shape_of(run)}, {Method.of(run)}: {warning}."
            warned.setdefault(re.sub(r"[0-9.]+ \S*bit/s", "", warning), note)
    yield from warned.values()


def notes(results: Record) -> Iterator[str]:
    yield "Machines are workers + spare ones. Efficiency is against one process, for each process."
    yield '"vs" is throughput over that of the fastest library with that type on the wire.'
    yield "The loss gap is the largest difference from one process's loss, over all steps."
    methods = [Method.of(run) for run in results["runs"]]
    if any(method.steps_alone for method in methods):
        yield "With local or asynchronous steps, a step's time is the mean, since only some wait."
    if has_held_out(results):
        yield '"Held-out" is the masked-LM loss on unseen text, after the last step.'
    elif any(method.trains_differently for method in methods):
        yield "Some of these train differently. Give --data and --held-out to see their loss."
    for tunings in filter(None, (run.get("tunings_step_s") for run in results["runs"])):
        times = [f"{name}, {tunings[name]:.3f} s" for name in sorted(tunings, key=tunings.get)]
        yield f"Open MPI ran with the fastest of: {'; '.join(times)}."
    if any(host["tcp_congestion"] == "bbr" for host in results["cluster"]["hosts"]):
        yield "Hosts use BBR, which gradsum avoids. Over TCP, the others may be faster with CUBIC."
    cluster = results["cluster"]
    if rates := cluster.get("uneven_bits_per_s"):
        yield f"Uneven links: {describe_rates(rates)}."
    if not cluster["link_bits_per_s"]:
        rates = cluster.get("bits_per_s")
        yield f"Links: {describe_rates(rates)}." if rates else "Give --rate for the bound."
    yield from hardware_notes(results)
    wires: dict[tuple[str, str], list[str]] = {}
    for each in results["not_run"]:
        wires.setdefault((Method.of(each).name, each["reason"]), []).append(each["wire"])
    for (library, reason), names in wires.items():
        yield f"Not run: {library} ({', '.join(dict.fromkeys(names))}): {reason}."


def render(results: Record) -> str:
    training = results["training"]
    where = ", and ".join(filter(None, [describe_links(results), describe_sharing(results)]))
    heading = (
        f"{describe_training(results)}, on {results['one_process']['device']}. The text is "
        f"{'made up' if training['made_up_text'] else training['data']}. The cluster has {where}. "
        f"A step's time is the median of {training['steps']}."
    )
    table = aligned(list(rows(results)), left=3)
    lines = [textwrap.fill(heading, 100), "", *table, "", *render_benches(results)]
    lines += [f"- {each}" for each in notes(results)]
    return "\n".join(lines) + "\n"
