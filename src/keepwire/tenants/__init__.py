"""Accounts, plans and apps: their store, and the one answer to "may this tenant do that now?"."""
