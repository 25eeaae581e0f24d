"""Drills: each looks for one way in which servers fail in production.

A drill is a module with a `DRILL`. It acts on a `Scene` and writes its evidence into a `Verdict`.
"""
