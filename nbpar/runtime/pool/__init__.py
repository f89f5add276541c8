"""This folder has the kernel's workers, and the interface that a cluster also implements."""
