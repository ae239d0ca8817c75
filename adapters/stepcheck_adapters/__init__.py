"""Adapters that put real engines behind the `Engine` interface, one module each."""
