"""The executable spec: records, events, rules and the checker. SPEC.md is its prose."""

SPEC_VERSION = 3
"""Raised by every new or stricter core rule."""
