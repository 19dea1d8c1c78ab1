"""Measurements, each run as a script. This is a package so that no installed one of the same name hides it."""
