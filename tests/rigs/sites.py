"""Puts some of a lab's hosts at another site, behind tests/paths/relay.c.

with Lab(hosts=5, rate="400mbit") as lab:
    move_away(lab, [2, 3], round_trip=0.1)
    lab.start_job(["gradsum-bench"], workers=4).finish(timeout=60)
"""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from rigs.lab import Lab, NetlabError

TUN = Path("/dev/net/tun")


def move_away(
    lab: Lab, hosts: Sequence[int], round_trip: float, capture: Path | None = None
) -> subprocess.Popen[bytes]:
    """Returns the relay, which ends with the lab. Two such sites are both round trips apart."""
    switch, site = f"{lab.name}-switch", f"site{hosts[0]}"
    taps = {f"{site}in": "br0", f"{site}out": site}
    words = ["relay", *taps, str(round_trip / 2), *([str(capture)] if capture else [])]
    relay = subprocess.Popen(["ip", "netns", "exec", switch, *words], stdout=subprocess.PIPE)
    lab.cleanup.enter_context(relay)
    lab.cleanup.callback(relay.kill)
    if not (relay.stdout and relay.stdout.readline()):
        raise NetlabError("the relay did not start")
    lines = [f"link add {site} up mtu 9000 type bridge"]
    lines += [f"link set {tap} up mtu 9000 qlen 10000 master {to}" for tap, to in taps.items()]
    lines += [f"link set port{host} master {site}" for host in hosts]
    subprocess.run(["ip", "-n", switch, "-batch", "-"], input="\n".join(lines).encode(), check=True)
    return relay


def give_global_addresses(lab: Lab) -> list[str]:
    """Adds a globally routable address to each host. No route leads out of a lab."""
    addresses = [f"11.77.0.{host + 1}" for host in range(lab.hosts)]
    for host, address in enumerate(addresses):
        ip = ["ip", "-n", f"{lab.name}-{host}"]
        if subprocess.check_output([*ip, "route", "show", "default"]):
            raise NetlabError(f"host{host} has a route out of the lab")
        subprocess.run([*ip, "address", "add", f"{address}/24", "dev", "eth0"], check=True)
    return addresses
