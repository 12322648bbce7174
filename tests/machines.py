"""Made-up adapters and GPUs for `cases/on_machine`, as in the kernel's Documentation/ABI."""

import os

from harness import CASES, skip_outside_ci

COUNTERS = "symbol_error", "port_rcv_errors", "link_error_recovery", "link_downed", "port_xmit_data"


class Machine:
    """With two active InfiniBand ports, and one that has no cable."""

    def __init__(self, lab, name, has_verbs=True):
        if os.geteuid() != 0:
            skip_outside_ci("it needs root, to mount")
        self.folder = lab.folder / "machines" / name
        self.prefix = CASES / "on_machine", self.folder
        for adapter in range(3):
            self.port(adapter, link_layer="InfiniBand", rate="400 Gb/sec (4X NDR)")
            self.port(adapter, state="4: ACTIVE", phys_state="5: LinkUp")
            self.count(adapter, **dict.fromkeys(COUNTERS, 0))
        self.unplug(2)
        self.write("dev/infiniband/uverbs0" if has_verbs else "dev/nothing", "")

    def write(self, path, text):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".new").write_text(f"{text}\n")
        file.with_suffix(".new").replace(file)

    def port(self, adapter, **files):
        for name, text in files.items():
            self.write(f"sys/class/infiniband/mlx5_{adapter}/ports/1/{name}", text)

    def count(self, adapter, **counters):
        self.port(adapter, **{f"counters/{name}": count for name, count in counters.items()})

    def unplug(self, adapter):
        self.port(adapter, state="1: DOWN", phys_state="2: Polling", rate="10 Gb/sec (4X SDR)")

    def add_gpus(self, count, device="0x2330", driver="570.86.15"):
        self.write("sys/module/nvidia/version", driver)
        for gpu in range(count):
            self.write(f"sys/bus/pci/drivers/nvidia/0000:{gpu:02x}:00.0/vendor", "0x10de")
            self.write(f"sys/bus/pci/drivers/nvidia/0000:{gpu:02x}:00.0/device", device)


def on_own_nodes(lab, count):
    """A machine for each of SLURM's nodes, and the option that has each agent run on its own."""
    machines = [Machine(lab, f"node0{n + 1}") for n in range(count)]
    command = f'exec {CASES}/on_machine {machines[0].folder.parent}/$(hostname) "$@"'
    wrapper = lab.script(f"#!/bin/sh\n{command}", "wrapper")
    wrapper.chmod(0o755)
    return machines, f"--agent-prefix={wrapper}"
