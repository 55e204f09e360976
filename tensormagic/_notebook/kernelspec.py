"""Add and remove a Jupyter kernel that starts with the extension loaded."""

from __future__ import annotations

import argparse
import tempfile

from ipykernel.kernelspec import write_kernel_spec
from jupyter_client.kernelspec import KernelSpecManager


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tensormagic", description=__doc__)
    parser.add_argument("action", choices=["install-kernel", "uninstall-kernel"])
    parser.add_argument("--name", default="tensormagic", help="the kernel's name (default: %(default)s)")
    options = parser.parse_args()
    manager, name = KernelSpecManager(), options.name.lower()
    if options.action == "uninstall-kernel":
        if name not in manager.find_kernel_specs():
            parser.exit(1, f"there is no kernel named {name!r}\n")
        print(f"removed {manager.remove_kernel_spec(name)}")
        return
    with tempfile.TemporaryDirectory() as folder:
        spec = write_kernel_spec(f"{folder}/spec", {"display_name": f"Python ({name})"}, ["--ext=tensormagic"])
        try:
            print(f"installed {manager.install_kernel_spec(spec, name, user=True)}")
        except (OSError, ValueError) as error:
            parser.exit(1, f"could not install the kernel: {error}\n")
