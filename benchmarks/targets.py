"""This module words every benchmark's verdict on a target."""

from __future__ import annotations


def verdict(target: str, met: bool) -> str:
    return f"target {target}: {'met' if met else 'MISSED'}"
