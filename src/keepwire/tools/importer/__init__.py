"""Brings over the apps of a Soketi, Sockudo, Reverb or Laravel set-up.

`sources` and `tables` read what is given, `setups` and `apps` translate it, and `outcome` stores the result.
"""
