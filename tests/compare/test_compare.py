"""gradsum compare, on emulated links and through sshd."""

import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from deploy.cli.compare import corpus, methods, table
from deploy.cli.compare.cluster import Shape
from deploy.cli.compare.comparison import choose_shapes, judge
from deploy.cli.compare.options import parse

from bert.driver import prepare
from compare.comparisons import PNG, QUICK, compare, methods_of
from launch.launchers import run, started


def test_one_command_compares_on_an_emulated_cluster(netlab, baselines):
    options = ["--workers", "2", "--servers", "1", "--rate", "1gbit", "--wires", "exact"]
    text, results = compare("gradsum", "compare", *QUICK, *options, "--uneven")
    *results["runs"], library, ours = results["runs"]
    assert methods_of(results) == [
        ("mpi", "exact", 2, 0),
        ("gloo", "exact", 2, 0),
        ("gradsum", "exact", 2, 0),
        ("gradsum", "exact", 2, 1),
    ]
    assert results["training"]["parameters"] == 1_024_514
    for each in results["runs"]:
        assert each["loss_gap"] < 1e-5 and len(each["losses"]) == 2
        assert each["link_bound_s"] == pytest.approx(4 * 1_024_514 * 8 / 1e9)
    tunings = results["runs"][0]["tunings_step_s"]
    assert len(tunings) == 3 and results["runs"][0]["step_s"] == min(tunings.values())
    assert "emulated links of 1 Gbit/s" in " ".join(text.split())
    fastest = min(results["runs"][:2], key=lambda run: run["step_s"])
    assert (library["comm"], ours["comm"], ours["servers"]) == (fastest["comm"], "gradsum", 1)
    assert ours["link_bound_s"] == pytest.approx(4 * 1_024_514 * 8 / 750e6)
    (row,) = (line for line in text.splitlines() if line.startswith("| 2+1 uneven | gradsum"))
    assert f"{library['step_s'] / ours['step_s']:.2f}x" in row
    assert "workers, 1 at 1 Gbit/s, 1 at 750 Mbit/s; spares, 1 at 500 Mbit/s." in text
    assert "Not run: NCCL (exact): it needs GPUs" in text

    del results["cluster"]["bits_per_s"], results["cluster"]["uneven_bits_per_s"]
    for each in results["runs"]:
        del each["uneven"]
    assert "| 2+1 " in table.render(results), "earlier releases wrote none of these keys"

    assert "give --overwrite" in run("gradsum", "compare").stderr
    mistaken = run("gradsum", "compare", *options, "--overwrite", "--scaling", "3")
    assert "--scaling 3 is more than the 2 workers" in mistaken.stderr
    Path("comparison/scaling.png").unlink()
    assert compare("gradsum", "compare", "--redraw")[0] == text


def test_each_machine_can_have_its_own_rate(netlab):
    rates = ["--worker-rates", "2x1gbit,200mbit", "--server-rates", "1gbit", "--scaling", "2"]
    text, results = compare(
        "gradsum", "compare", *QUICK, *rates, "--comms", "gradsum", "--wires", "bf16"
    )
    bounds = [run["link_bound_s"] / (2 * 1_024_514 * 8) for run in results["runs"]]
    assert bounds == pytest.approx([1 / 200e6, 1 / 1e9])
    assert results["runs"][0]["step_s"] > 0.9 * results["runs"][0]["link_bound_s"]
    assert "Links: workers, 2 at 1 Gbit/s, 1 at 200 Mbit/s; spares, 1 at 1 Gbit/s." in text


def test_uneven_links_are_added_unless_the_user_describes_the_cluster():
    given = [
        "",
        "--model tiny",
        "--no-uneven",
        "--rate 1gbit",
        "--servers 0",
        "--workers 3 --uneven",
    ]
    uneven = [parse(each.split(), "").uneven for each in given]
    assert uneven == [True, True, False, False, False, True]


@pytest.mark.slow
def test_the_installed_command_compares_through_sshd(sshd_lab, baselines, build, tmp_path):
    install = ["meson", "install", "-C", build, "--no-rebuild", "--destdir", tmp_path / "root"]
    subprocess.run(install, check=True, capture_output=True)
    (gradsum,) = (tmp_path / "root").glob("**/bin/gradsum")
    lab, ssh = sshd_lab(hosts=5, rate="1gbit")
    Path("workers").write_text("".join(f"root@{lab.address(host)}\n" for host in range(3)))
    Path("spares").write_text(f"# one\n{lab.address(3)}\n")
    # In its own view of the files, the command has neither the checkout nor the build.
    hide = 'mount -t tmpfs none "$0" && mount -t tmpfs none "$1" && shift && exec "$@"'
    root = Path(__file__).parents[2]
    words = ["unshare", "--mount", "sh", "-c", hide, build, root, *lab.beside(4), gradsum]
    words += ["compare", *QUICK, "--ssh", shlex.join(ssh), "--wires", "int8"]
    text, results = compare(*words, "--worker-hostfile", "workers", "--server-hostfile", "spares")
    assert methods_of(results) == [
        (comm, wire, workers, servers)
        for workers in (3, 2)
        for comm, wire, servers in [("mpi", "bf16", 0), ("gloo", "bf16", 0), ("gradsum", "int8", 1)]
    ]
    assert [host["name"] for host in results["cluster"]["hosts"]] == [f"host{i}" for i in range(4)]
    assert [run["comm"] for run in results["benches"]] == ["mpi", "gloo", "gradsum", "gradsum"]
    assert all(0 < host["measured_bits_per_s"] < 1.2e9 for host in results["fabric"]["hosts"])
    assert "gradsum uses TCP, and measured" in text and "share one computer" in " ".join(
        text.split()
    )


@pytest.mark.slow
def test_a_baseline_that_fails_is_listed_with_its_reason(netlab, baselines):
    options = ["--workers", "2", "--servers", "0", "--wires", "exact", "--comms", "gloo", "gradsum"]
    text, _ = compare("env", "GLOO_SOCKET_IFNAME=absent0", "gradsum", "compare", *QUICK, *options)
    assert "Not run: Gloo (exact): " in text and "absent0" in text


@pytest.mark.slow
def test_a_tuning_that_fails_does_not_cost_open_mpi_its_place(netlab, baselines, tmp_path):
    refuses = '[ -z "$OMPI_MCA_btl_tcp_eager_limit" ] || { echo no memory; exit 1; }'
    Path("mpirun").write_text(f'#!/bin/sh\n{refuses}\nexec {shutil.which("mpirun")} "$@"\n')
    Path("mpirun").chmod(0o755)
    options = ["--workers", "2", "--servers", "0", "--wires", "exact", "--comms", "mpi"]
    path = f"PATH={tmp_path}:{os.environ['PATH']}"
    _, results = compare("env", path, "gradsum", "compare", *QUICK, *options)
    assert list(results["runs"][0]["tunings_step_s"]) == ["ring", "its own choice"]
    log = Path("comparison/logs/2+0-mpi-exact-ring-with-eager-sends.log")
    assert log.read_text() == "no memory\n"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing_behind(netlab, number):
    with started("gradsum", "compare", "--workers", "2", "--steps", "100000") as job:
        job.wait_for("gradsum-keeper", 2)
        assert list(Path("/tmp").glob(f"gradsum-compare-{job.pid}-*"))
        os.kill(job.pid, number)
        assert job.finish().returncode == 128 + number
    assert f"gradsum{job.pid}x" not in subprocess.check_output(["ip", "netns", "list"], text=True)
    assert not list(Path("/tmp").glob(f"gradsum-compare-{job.pid}-*"))


def test_without_root_it_says_why_it_cannot_emulate():
    as_another = ["unshare", "--user"] if os.geteuid() == 0 else []
    if as_another and run(*as_another, "true").returncode != 0:
        pytest.skip("root cannot become another user here, for want of user namespaces")
    done = run(*as_another, "gradsum", "compare")
    assert done.returncode == 1
    assert "cannot emulate a cluster: network namespaces need root" in done.stderr
    assert not Path("comparison").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--rate", "100"], "takes a rate such as 400mbit"),
        (["--rate", "3GBps"], "takes a rate such as 400mbit"),
        (["--worker-rates", "2x1gbit,fast"], "such as 3x25gbit,10gbit, and cannot read 'fast'"),
        (["--worker-rates", "1gbit"], "must list at least 2 machines"),
        (["--server-rates", "99999999999x1gbit"], "lists more than 4096 machines"),
        (
            ["--servers", "0", "--server-rates", "1gbit"],
            "--servers is 0, but --server-rates lists 1",
        ),
        (["--worker-hostfile", "hosts", "--uneven"], "--uneven is for an emulated cluster"),
        (
            ["--worker-hostfile=hosts", "--procs=1", "--worker-rates=3x1gbit"],
            "--worker-rates lists 3, but --worker-hostfile has 2",
        ),
        (["--bench-bytes", "6"], "takes a multiple of 4 such as 256M"),
        (["--", "--comm=mpi"], "--comm cannot follow '--'"),
        (["--worker-hostfile", "hosts"], "the slots in hosts differ; give --procs"),
        (["--redraw", "--output", "."], "results.json has version 2, but this gradsum reads 1"),
        (["--redraw", "--output", "other"], "is damaged, or not a comparison's results"),
    ],
)
def test_mistakes_are_named(words, message):
    Path("hosts").write_text("a\nb slots=2\n")
    Path("results.json").write_text('{"version": 2}')
    Path("other").mkdir()
    Path("other/results.json").write_text('{"version": 1}')
    done = run("gradsum", "compare", *words)
    assert done.returncode != 0 and message in done.stderr


def test_nccl_shares_the_work_in_the_formats_that_it_can_sum():
    chosen = methods.choose(["gradsum"], ["bf16", "int8"], True, ["cpu", "nccl"])
    assert list(map(str, chosen)) == ["gradsum, bf16", "gradsum + NCCL, bf16", "gradsum, int8"]


def test_smaller_jobs_keep_the_share_of_spare_machines():
    shapes = choose_shapes(Shape(8, 4, 2), scaling=None)
    assert list(map(str, shapes)) == ["8+4x2", "6+3x2", "4+2x2", "3+2x2", "2+1x2"]


def test_runs_are_judged_by_the_bound_and_against_the_fastest_library():
    results = {
        "one_process": {"step_s": 2.0, "losses": [9.0, 8.0]},
        "cluster": {"bits_per_s": {"workers": [32e6] * 4, "servers": [32e6] * 4}},
        "training": {"parameters": 10**6},
    }
    timed = [("mpi", "exact", 0, 2), ("gloo", "exact", 0, 1.8), ("gloo", "bf16", 0, 0.9)]
    timed += [("gradsum", "exact", 4, 1.2), ("gradsum", "int8", 4, 0.6)]
    common = {"spares": False, "workers": 4, "procs": 1, "uneven": False, "losses": [9.0, 8.25]}
    runs = results["runs"] = [
        judge(dict(zip(["comm", "wire", "servers", "step_s"], each, strict=True)) | common, results)
        for each in timed
    ]
    assert [run["bound_s"] for run in runs] == [1.5, 1.5, 0.75, 1, 0.5]
    assert (runs[3]["efficiency"], runs[3]["loss_gap"]) == (0.5 / 1.2, 0.25)
    assert [table.against(results, run, 4) for run in runs[3:]] == ["1.50x", "3.00x"]
    assert [table.against(results, run, 2) for run in runs[3:]] == ["", "1.50x"]
    assert methods.bound_seconds([8] * 4, [8] * 9, 1) == 1


def test_local_steps_and_feedback_bring_their_own_runs_and_bounds():
    chosen = methods.choose(["gloo", "gradsum"], ["exact", "onebit"], False, ["cpu"], [50])
    assert [(str(each), each.bytes_per_parameter) for each in chosen] == [
        ("Gloo, exact", 4),
        ("gradsum, exact", 4),
        ("gradsum, 50 local steps, exact", 4 / 50),
        ("Gloo, bf16", 2),
        ("gradsum, onebit", 12 / 64),
        ("gradsum, 50 local steps, onebit", 12 / 64 / 50),
    ]


def test_only_the_asynchronous_runs_are_so_whatever_the_user_has_set(monkeypatch):
    monkeypatch.setenv("BYTEPS_ENABLE_ASYNC", "1")
    chosen = methods.choose(["gradsum"], ["exact", "topk"], False, ["cpu"], max_staleness=[6])
    assert [(str(each), each.variables()) for each in chosen] == [
        ("gradsum, exact", {"BYTEPS_ENABLE_ASYNC": "0"}),
        ("gradsum, staleness 6, exact", {"BYTEPS_ENABLE_ASYNC": "1", "GRADSUM_MAX_STALENESS": "6"}),
        ("gradsum, topk", {"BYTEPS_ENABLE_ASYNC": "0"}),
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--max-staleness 4 --wires topk", "needs a format without error feedback"),
        ("--held-out unseen", "--held-out needs --data"),
        ("--sync-every 8 --steps 7", "too few to time a round of --sync-every 8"),
        ("--sync-every 8 --comms gloo", "--sync-every needs gradsum"),
    ],
)
def test_a_comparison_of_losses_that_cannot_work_is_refused(words, cause, capsys):
    with pytest.raises(SystemExit):
        parse(words.split(), "")
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_held_out_loss_is_plotted_against_time(netlab):
    corpus.write_text(Path())
    prepare("text.txt", "corpus", "--vocab", "vocab.txt")
    words = ["--workers", "2", "--servers", "0", "--rate", "1gbit", "--comms", "gradsum"]
    words += ["--wires", "exact", "topk", "--sync-every", "4", "--max-staleness", "2"]
    words += ["--data", "corpus"]
    words += ["--held-out", "corpus", *QUICK, "--steps", "7", "--", "--held-out-samples", "32"]
    text, results = compare("gradsum", "compare", *words)
    modes = [(run["sync_every"], run["max_staleness"]) for run in results["runs"]]
    assert modes == [(0, 0), (4, 0), (0, 2), (0, 0), (4, 0)]
    assert results["runs"][2]["loss_gap"] > 100 * results["runs"][0]["loss_gap"]
    for each in results["runs"]:
        curve = each["held_out"]
        assert [point["step"] for point in curve] == list(range(1, 9))
        assert curve[-1]["s"] - curve[0]["s"] == pytest.approx(sum(each["timed_steps_s"]))
        assert curve[-1]["mlm_loss"] < curve[0]["mlm_loss"]
        assert f" {curve[-1]['mlm_loss']:.3f} |" in text
    assert Path("comparison/loss.png").read_bytes().startswith(PNG)
