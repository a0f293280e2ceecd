"""Runs a program that was traced with symbolic dimensions on arrays with run-time sizes."""
