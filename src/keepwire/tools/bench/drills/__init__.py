"""Drills: each looks for one way in which servers fail in production.

A drill is a module with a `DRILL`. It is given a `Setup` and writes its evidence into a `Verdict`.
"""
