"""Steering: applies a method to one `generate` call. docs/architecture.md follows a call."""
