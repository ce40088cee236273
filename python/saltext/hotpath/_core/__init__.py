"""What every part shares: its on/off state, the daemon's status files, alerts and redaction."""
