"""Linking a program to a device, and running it on addresses."""
