"""Brings over the apps of a Soketi, Sockudo, Reverb or Laravel set-up.

`sources` reads what is given, with `variables`, `compose`, `spreadsheets` and `tables`. `setups` translates
it, with a module for each server, `apps`, `redis` and `server`. `outcome` stores the result, and `report`
words the notes.
"""
