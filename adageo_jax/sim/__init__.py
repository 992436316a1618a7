"""Simulators behind one NumPy interface."""
