"""Workloads for checking and timing the ops."""
