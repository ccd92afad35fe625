"""Reads task files into a catalogue of tasks."""
