"""`python -m tensormagic install-kernel` and `uninstall-kernel`."""

from tensormagic._notebook.kernelspec import main

main()
