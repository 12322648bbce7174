"""The devices as torch sees them."""

from safelaunch_agent.system import torch_call


def count_devices(kind: str) -> int | None:
    """Zero if there is none, and None if torch knows no such kind."""
    return torch_call.call(_count_devices, kind)


def gpu_pci_addresses() -> list[str]:
    return torch_call.call(_gpu_pci_addresses)


def _count_devices(kind: str) -> int | None:
    import torch

    if kind == "auto":
        module = getattr(torch, "accelerator", torch.cuda)
    elif kind in ("gpu", "xpu", torch._C._get_privateuse1_backend_name()):
        module = getattr(torch, "cuda" if kind == "gpu" else kind, None)
    else:
        return None
    return int(module.device_count()) if module and module.is_available() else 0


def _gpu_pci_addresses() -> list[str]:
    import torch

    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"{g.pci_domain_id:04x}:{g.pci_bus_id:02x}:{g.pci_device_id:02x}.0" for g in gpus]
