"""Looks at privacy from outside a run: planning and auditing."""
