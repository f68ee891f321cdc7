"""The run folder: its record, ledger, checkpoints and logs."""
