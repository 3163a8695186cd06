"""Starts and stops a service's processes, and finds a running one."""
